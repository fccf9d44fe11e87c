"""Running one node on a provider that has only the primitives, and on an oracle."""

from typing import NamedTuple

import numpy as np
from cpu_testing import assert_same, graph_model, node_model, run_onnxruntime

import epkit
import epkit_primitive
import epkit_toolkit as toolkit
from epkit import sdk


class Stepwise:
    """The example provider, but it rounds halves after every node, as a chip would."""

    epkit_describe = staticmethod(epkit_primitive.epkit_describe)
    epkit_capability = staticmethod(epkit_primitive.epkit_capability)
    epkit_decompose = staticmethod(epkit_primitive.epkit_decompose)

    @sdk.hookimpl
    def epkit_compile(self, partition):
        return toolkit.StepList(partition, epkit_primitive.TABLE)


class Case(NamedTuple):
    """`oracle` is onnxruntime or a provider. `needs_sizes`: the rule declines symbolic shapes."""

    op: str
    inputs: tuple
    options: dict
    oracle: str
    tolerance: float
    needs_sizes: bool

    def __str__(self):
        return self.op.removeprefix("com.microsoft.")

    def model(self, *, static):
        model, feeds = node_model(self.op, *self.inputs, **self.options)
        declared = graph_model([], feeds, static=True).graph.input
        for value, known in zip(model.graph.input, declared, strict=True):
            # Even a model with symbolic shapes knows how many axes or pads it lists.
            is_list = feeds[value.name].ndim == 1 and feeds[value.name].dtype == np.int64
            if static or is_list:
                value.CopyFrom(known)
        return model, feeds


def case(op, *inputs, oracle="onnxruntime", tolerance=1e-5, needs_sizes=False, **options):
    return Case(op, inputs, options, oracle, tolerance, needs_sizes)


def ints(*numbers):
    return np.array(numbers, np.int64)


def run_on(provider, model, feeds, *, optimize=True):
    if provider == "onnxruntime":
        return run_onnxruntime(model, feeds)
    options = epkit.SessionOptions()
    if not optimize:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    with epkit.InferenceSession(model, options, [provider], strict=True) as session:
        assert len(session.placement.partitions) == 1
        return session.run(None, feeds)


def check(case):
    """With fixed sizes and folding, and then with symbolic sizes and none."""
    model, feeds = case.model(static=True)
    expected = run_on(case.oracle, model, feeds)
    assert_same(run_on("stepwise", model, feeds), expected, case.tolerance)
    model, feeds = case.model(static=case.needs_sizes)
    assert_same(run_on("stepwise", model, feeds, optimize=False), expected, case.tolerance)
