"""Replacing the shape arithmetic before a Reshape with a constant.

Exporters write `x.view(batch, length, 12, 32)` as Shape, Gather, Unsqueeze and Concat. Where the
sizes that are looked up stay in their places, Reshape's own "0 keeps a size" says the same.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from epkit.sdk import DataType, Value
from epkit_cpu import _native
from epkit_cpu._builder import constant
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step


class _Size(NamedTuple):
    """A size that is known only at run time."""

    tensor: Value
    axis: int


_Entries: TypeAlias = list[int | _Size]
_MAX_DEPTH = 5


def fold_reshape_targets(routine: Routine) -> None:
    flow = Dataflow(routine)
    for step in routine.steps:
        target = step.input(1)
        if step.kernel != "Reshape" or target is None or target.is_constant or target.rank != 1:
            continue
        entries = _entries_of(flow, target, _MAX_DEPTH)
        if entries is None or (step.attributes.get("allowzero") and 0 in entries):
            continue
        sizes = [0 if entry == (step.inputs[0], at) else entry for at, entry in enumerate(entries)]
        if all(isinstance(size, int) for size in sizes):
            step.inputs[1] = constant(sizes, DataType.INT64)
            step.attributes["allowzero"] = 0


def _entries_of(flow: Dataflow, value: Value | None, depth: int) -> _Entries | None:
    """The elements of a short list, or a scalar, that is made of constants and sizes."""
    if value is None or value.dtype is not DataType.INT64 or value.rank not in (0, 1):
        return None
    if value.is_constant:
        return _constant_entries(value)
    step = flow.producer(value, "Shape", "Gather", "Concat", "Unsqueeze", "Squeeze")
    if step is None or depth == 0:
        return None
    if step.kernel == "Shape":
        return _sizes_of(step)
    sources = step.inputs if step.kernel == "Concat" else step.inputs[:1]
    entries: _Entries = []
    for source in sources:
        part = _entries_of(flow, source, depth - 1)
        if part is None or len(entries) > _native.MAX_RANK:
            return None
        entries += part
    if step.kernel != "Gather":
        return entries
    indices = _constant_entries(step.inputs[1]) or []
    count = len(entries)
    picked = [entries[at] for at in indices if isinstance(at, int) and -count <= at < count]
    return picked if indices and len(picked) == len(indices) else None


def _constant_entries(value: Value | None) -> _Entries | None:
    contents = value.constant if value else None
    if contents is None or contents.size > _native.MAX_RANK:
        return None
    return list(contents.ravel().tolist())


def _sizes_of(shape: Step) -> _Entries | None:
    tensor = shape.inputs[0]
    if tensor is None or tensor.rank is None:
        return None
    axes = range(tensor.rank)[shape.attributes.get("start") : shape.attributes.get("end")]
    return [_Size(tensor, axis) for axis in axes]
