"""Runs the nodes of a partition in order, and holds onnx.reference to the `Executable` contract."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from epkit.sdk import (
    Cancelled,
    DataType,
    InvalidInput,
    Node,
    OptionalType,
    OutOfMemory,
    Partition,
    ProfileLevel,
    RunContext,
    SequenceType,
    Span,
    TensorType,
    Value,
    ValueType,
)
from epkit_graph import widen_halves
from epkit_reference._corrections import corrected_kernel
from epkit_reference._kernels import Kernel, summary


class _Step(NamedTuple):
    node: Node
    kernel: Kernel
    last_uses: list[Value]


class Program:
    """The executable for one partition."""

    def __init__(self, partition: Partition) -> None:
        self._inputs = partition.inputs
        self._outputs = partition.outputs
        kernels = {claim.nodes[0]: cast(Kernel, claim.tag) for claim in partition.claims}
        self._steps = [
            _Step(node, kernels.get(node) or corrected_kernel(node), [])
            for node in widen_halves(partition).nodes
        ]
        last_reader = {value: step for step in self._steps for value in step.node.reads()}
        for value, step in last_reader.items():
            if not partition.is_output(value):
                step.last_uses.append(value)
        self._constants = {value: value.constant for value in last_reader if value.is_constant}

    def __call__(self, inputs: Sequence[Any], context: RunContext, /) -> list[Any]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        with np.errstate(all="ignore"):  # Overflows and NaNs are results, not warnings.
            for node, kernel, last_uses in self._steps:
                if context.cancelled:
                    raise Cancelled("the run was terminated", node=node.name)
                start = time.perf_counter_ns()
                arguments = [_protected(values[value]) for value in node.reads()]
                results = _compute(node, kernel, arguments)
                values.update(zip(node.writes(), results, strict=True))
                for value in last_uses:
                    del values[value]
                if context.profiling >= ProfileLevel.KERNELS:
                    elapsed = time.perf_counter_ns() - start
                    shapes = _shapes(arguments), _shapes(results)
                    context.record(Span(node.op, start, elapsed, (node.name,), *shapes))
        try:
            return [_owned(values[value]) for value in self._outputs]
        except MemoryError as error:
            raise OutOfMemory(summary(error)) from None


def _compute(node: Node, kernel: Kernel, arguments: Sequence[Any]) -> list[Any]:
    try:
        pairs = zip(kernel(arguments), node.writes(), strict=True)
        return [_conformed(result, value.type) for result, value in pairs]
    except MemoryError as error:
        raise OutOfMemory(summary(error), node=node.name) from None
    except Exception as error:
        # onnx.reference checks little itself: bad shapes and indices surface as numpy's errors.
        given = ", ".join(str(list(shape)) for _, shape in _shapes(arguments))
        cause = f"{node.op} failed on inputs of shapes {given or 'none'}: {summary(error)}"
        raise InvalidInput(cause, node=node.name) from error


def _conformed(result: Any, value_type: ValueType | None) -> Any:
    """The result in the type that the graph promises. numpy often promotes to a wider one."""
    if isinstance(value_type, OptionalType):
        return None if result is None else _conformed(result, value_type.element)
    if isinstance(value_type, SequenceType):
        return [_conformed(element, value_type.element) for element in result]
    if isinstance(value_type, TensorType):
        array = np.asarray(result, value_type.dtype.numpy)
        promised = value_type.shape
        if promised is not None and (
            len(promised) != array.ndim
            or any(
                isinstance(p, int) and p != n for p, n in zip(promised, array.shape, strict=True)
            )
        ):
            raise ValueError(f"the result has shape {list(array.shape)}, not {list(promised)}")
        return array
    if isinstance(result, bool | np.generic | np.ndarray):
        array = np.asarray(result)
        return array.astype(DataType.of(array.dtype).numpy, copy=False)
    return result


def _protected(value: Any) -> Any:
    """The value in a form through which an operator cannot change it."""
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, list):
        return [_protected(element) for element in value]
    return dict(value) if isinstance(value, dict) else value


def _owned(value: Any) -> Any:
    """A copy, since operators freely return their inputs or views of them."""
    if isinstance(value, np.ndarray):
        return np.array(value, order="C")
    if isinstance(value, list):
        return [_owned(element) for element in value]
    return dict(value) if isinstance(value, dict) else value


def _shapes(values: Sequence[Any]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    arrays = (value for value in values if isinstance(value, np.ndarray))
    return tuple((DataType.of(array.dtype), array.shape) for array in arrays)
