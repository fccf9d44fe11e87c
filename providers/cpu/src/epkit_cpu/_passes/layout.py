"""Keeping tensors channels-last from one convolution to the next.

Each sliding-window step is lowered between two transposes. This pass moves the one that restores
ONNX's layout down, past the steps that can work in any layout, until it meets its inverse. The
transposes it passes by stay in place, and are dropped if nothing reads them any more.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from epkit.sdk import DataType, Value
from epkit_cpu._builder import constant, temporary
from epkit_cpu._passes.transposes import Perm, compose, permutation
from epkit_cpu._quantized import is_single
from epkit_cpu._steps import Routine, Step
from epkit_toolkit import inverse_order

_ELEMENTWISE = frozenset(
    {"Abs", "Activate", "Add", "Cast", "Div", "Equal", "ExponentialUnit", "Greater", "Less", "Max"}
    | {
        "Min",
        "Mul",
        "Neg",
        "Pow",
        "PRelu",
        "QuantizedAdd",
        "Reciprocal",
        "Softsign",
        "Sub",
        "Where",
    }
)


class _Transposed(NamedTuple):
    """How a value derives from one in another layout."""

    source: Value
    perm: Perm
    restores_layout: bool


def propagate_layout(routine: Routine) -> None:
    if sum(step.kernel == "Transpose" for step in routine.steps) < 2:
        return
    rewriter = _Rewriter()
    for step in routine.steps:
        rewriter.add(step)
    routine.steps = rewriter.steps


class _Rewriter:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._transposed: dict[Value | None, _Transposed] = {}
        self._converted: dict[tuple[Value, Perm], Value] = {}

    def add(self, step: Step) -> None:
        if perm := permutation(step):
            self._add_transpose(step, perm)
        elif not self._add_in_other_layout(step):
            self.steps.append(step)

    def _add_transpose(self, step: Step, perm: Perm) -> None:
        source, output = step.inputs[0], step.outputs[0]
        if source is None or output is None:
            return
        earlier = self._transposed.get(source)
        if earlier and len(earlier.perm) == len(perm):
            source, perm = earlier.source, compose(earlier.perm, perm)
        in_order = perm == tuple(range(len(perm))) and source.rank == len(perm)
        if twin := source if in_order else self._converted.get((source, perm)):
            self.steps.append(Step("Identity", [twin], [output], {}, step.nodes))
        else:
            self.steps.append(Step("Transpose", [source], [output], {"perm": perm}, step.nodes))
            self._converted[source, perm] = output
        self._transposed[output] = _Transposed(source, perm, "restores_layout" in step.attributes)

    def _add_in_other_layout(self, step: Step) -> bool:
        rule = _RULES.get(step.kernel)
        if rule is None and step.kernel not in _ELEMENTWISE:
            return False
        data_count = len(step.inputs) if rule is None or step.kernel == "Concat" else 1
        data = step.inputs[:data_count]
        known = (self._transposed.get(value) for value in data)
        perm = next((each.perm for each in known if each and each.restores_layout), None)
        if perm is None or not all(self._can_convert(value, perm, rule is None) for value in data):
            return False
        moved = dataclasses.replace(step, inputs=step.inputs[:], attributes=dict(step.attributes))
        if rule is not None and not rule(moved, perm):
            return False

        moved.inputs[:data_count] = [value and self._convert(value, perm, step) for value in data]
        moved.outputs = [value and _before_transpose(value, perm) for value in step.outputs]
        self.steps.append(moved)
        for inner, output in zip(moved.outputs, step.outputs, strict=True):
            restore = Step("Transpose", [inner], [output], {"restores_layout": True}, step.nodes)
            self._add_transpose(restore, perm)
        return True

    def _can_convert(self, value: Value | None, perm: Perm, broadcasts: bool) -> bool:
        if (known := self._transposed.get(value)) and len(known.perm) == len(perm):
            return True
        if value is None or value.rank is None:
            return False
        return value.rank == len(perm) or (broadcasts and value.rank < len(perm))

    def _convert(self, value: Value, perm: Perm, reader: Step) -> Value:
        """The tensor that gives `value` when transposed by `perm`, up to broadcasting."""
        known = self._transposed.get(value)
        if known and known.perm == perm:
            return known.source
        if value.shape is not None and len(value.shape) < len(perm):
            if all(size == 1 for size in value.shape):
                return value
            value = self._with_rank(value, len(perm), reader)
        inverse = inverse_order(perm)
        if (contents := value.constant) is not None:
            return Value.of(value.name, np.ascontiguousarray(contents.transpose(inverse)))
        converted = _before_transpose(value, perm)
        self._add_transpose(Step("Transpose", [value], [converted], {}, reader.nodes), inverse)
        return converted

    def _with_rank(self, value: Value, rank: int, reader: Step) -> Value:
        shape = value.shape or ()
        added = range(rank - len(shape))
        if (contents := value.constant) is not None:
            return Value.of(value.name, np.expand_dims(contents, tuple(added)))
        wider = temporary(value.dtype, (1,) * len(added) + shape)
        axes = constant(added, DataType.INT64)
        self.steps.append(Step("Unsqueeze", [value, axes], [wider], {}, reader.nodes))
        return wider


def _before_transpose(value: Value, perm: Perm) -> Value:
    shape = value.shape if value.shape and value.rank == len(perm) else (None,) * len(perm)
    return temporary(value.dtype, tuple(shape[perm.index(axis)] for axis in range(len(perm))))


# A rule restates a step's axes for inputs that are not yet transposed, or says that it cannot.


def _moved_axes(axes: list[int], perm: Perm) -> list[int] | None:
    in_range = all(-len(perm) <= axis < len(perm) for axis in axes)
    return [perm[axis] for axis in axes] if axes and in_range else None


def _move_axis_attribute(step: Step, perm: Perm) -> bool:
    moved = _moved_axes([step.attributes.get("axis", 0)], perm)
    if moved:
        step.attributes["axis"] = moved[0]
    return moved is not None


def _move_axes_input(step: Step, perm: Perm, index: int, default: list[int]) -> bool:
    given = step.input(index)
    contents = given.constant if given else np.array(default)
    moved = None if contents is None or contents.ndim != 1 else _moved_axes(contents.tolist(), perm)
    if moved:
        step.inputs += [None] * (index + 1 - len(step.inputs))
        step.inputs[index] = constant(moved, DataType.INT64)
    return moved is not None


def _move_pad(step: Step, perm: Perm) -> bool:
    return _move_axes_input(step, perm, 3, list(range(len(perm))))


def _move_slice(step: Step, perm: Perm) -> bool:
    return _move_axes_input(step, perm, 3, [])


def _move_reduction(step: Step, perm: Perm) -> bool:
    return bool(step.attributes.get("keepdims", 1)) and _move_axes_input(step, perm, 1, [])


def _move_resize(step: Step, perm: Perm) -> bool:
    moved = _moved_axes(list(step.attributes.get("axes") or range(len(perm))), perm)
    step.attributes["axes"] = moved
    return moved is not None


def _move_quantization(step: Step, perm: Perm) -> bool:
    """With a single scale, or one for each index along an axis."""
    if is_single(step.input(1)):
        return True
    step.attributes.setdefault("axis", 1)
    return not step.attributes.get("block_size") and _move_axis_attribute(step, perm)


_RULES: dict[str, Callable[[Step, Perm], bool]] = {
    "ChannelAffine": _move_axis_attribute,
    "Concat": _move_axis_attribute,
    "DequantizeLinear": _move_quantization,
    "LookUpBytes": lambda step, perm: True,
    "Pad": _move_pad,
    "QuantizeLinear": _move_quantization,
    "ReduceMax": _move_reduction,
    "ReduceMean": _move_reduction,
    "ReduceSum": _move_reduction,
    "Resize": _move_resize,
    "Slice": _move_slice,
    "Split": _move_axis_attribute,
}
