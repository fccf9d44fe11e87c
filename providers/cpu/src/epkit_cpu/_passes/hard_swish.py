"""HardSwish as it is spelt out before opset 14: x * hard_sigmoid(x), or x * relu6(x + 3) / 6."""

from __future__ import annotations

import math
from typing import NamedTuple

from epkit.sdk import DataType, Value
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step


class _Gate(NamedTuple):
    """Steps that compute `factor * clip(x / 6 + 0.5, 0, 1)`."""

    factor: float
    steps: tuple[Step, ...]


def fuse_hard_swish(routine: Routine) -> None:
    flow = Dataflow(routine)
    for product in routine.steps:
        if product.kernel != "Mul":
            continue
        for x, other in (product.inputs, product.inputs[::-1]):
            if x is None or x.dtype is not DataType.FLOAT or not (gate := _gate(flow, other, x)):
                continue
            last: Step | None = product
            factor = gate.factor
            if not _is(factor, 1) and (last := flow.sole_reader(product.outputs[0])):
                factor *= _scaling(last, product.outputs[0], x)
            if last and _is(factor, 1):
                steps = (*gate.steps, product, last)
                last.nodes = tuple(dict.fromkeys(node for step in steps for node in step.nodes))
                last.kernel, last.inputs = "Activate", [x]
                last.attributes = {"activation": "HardSwish"}
                break


def _gate(flow: Dataflow, value: Value | None, x: Value) -> _Gate | None:
    scaled = flow.producer(value, "Mul", "Div")
    if scaled is None:
        return _unscaled_gate(flow, value, x)
    for operand in scaled.inputs:
        if gate := _unscaled_gate(flow, operand, x):
            return _Gate(gate.factor * _scaling(scaled, operand, x), (*gate.steps, scaled))
    return None


def _unscaled_gate(flow: Dataflow, value: Value | None, x: Value) -> _Gate | None:
    step = flow.producer(value, "Activate")
    if step is None:
        return None
    kind = step.attributes["activation"]
    alpha, beta = (step.attributes.get(f"activation_{name}", 0) for name in ("alpha", "beta"))
    if kind == "HardSigmoid" and step.inputs[0] is x and _is(alpha, 1 / 6) and beta == 0.5:
        return _Gate(1, (step,))
    shift = flow.producer(step.inputs[0], "Add")
    if (kind, alpha, beta) == ("Clip", 0, 6) and shift and _number_beside(shift, x, x) == 3:
        return _Gate(6, (shift, step))
    return None


def _scaling(step: Step, operand: Value | None, x: Value) -> float:
    """The number that the step multiplies its operand by; NaN if it does something else."""
    if step.kernel == "Mul":
        return _number_beside(step, operand, x)
    if step.kernel == "Div" and step.inputs[0] is operand:
        return 1 / (_number_beside(step, operand, x) or math.nan)
    return math.nan


def _number_beside(step: Step, operand: Value | None, x: Value) -> float:
    """The step's other input, if that is one constant number which adds no axis to x; else NaN."""
    other = step.inputs[step.inputs[0] is operand] if operand in step.inputs else None
    if other is None or other.shape is None or other.shape != (1,) * len(other.shape):
        return math.nan
    contents = other.constant if len(other.shape) <= (x.rank or 0) else None
    return math.nan if contents is None else float(contents.item())


def _is(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=1e-6)
