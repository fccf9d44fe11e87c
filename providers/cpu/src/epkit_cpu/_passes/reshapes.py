"""Replacing the shape arithmetic before a Reshape with a constant.

Exporters write `x.view(batch, length, 12, 32)` as Shape, Gather, Unsqueeze and Concat. If each size
that is looked up stays on its own axis, a constant target says the same, because 0 keeps a size.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from epkit.sdk import DataType, Value
from epkit_cpu import _native
from epkit_cpu._builder import constant
from epkit_cpu._kernel import Kernel, Variadic
from epkit_cpu._kernels import Concat, Gather, Reshape, Shape, Squeeze, Unsqueeze
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine


class _Size(NamedTuple):
    """A size that is known only at run time."""

    tensor: Value
    axis: int


_Entries: TypeAlias = list[int | _Size]
_MAX_DEPTH = 5


def fold_reshape_targets(routine: Routine) -> None:
    flow = Dataflow(routine)
    for step in routine.steps_of(Reshape):
        reshape = step.kernel
        if reshape.shape is None or reshape.shape.is_constant or reshape.shape.rank != 1:
            continue
        entries = _entries_of(flow, reshape.shape, _MAX_DEPTH)
        if entries is None or (reshape.allowzero and 0 in entries):
            continue
        sizes = [0 if entry == (reshape.x, axis) else entry for axis, entry in enumerate(entries)]
        if all(isinstance(size, int) for size in sizes):
            reshape.shape = constant(sizes, DataType.INT64)
            reshape.allowzero = False


def _entries_of(flow: Dataflow, value: Value | None, depth: int) -> _Entries | None:
    """The elements of a short list, or a scalar, that is made of constants and sizes."""
    if value is None or value.dtype is not DataType.INT64 or value.rank not in (0, 1):
        return None
    if value.is_constant:
        return _constant_entries(value)
    step = flow.producer(value, Kernel)
    if step is None or depth == 0:
        return None
    match kernel := step.kernel:
        case Shape():
            return _sizes_of(kernel)
        case Concat():
            return _joined_entries(flow, kernel.parts, depth - 1)
        case Squeeze() | Unsqueeze():
            return _entries_of(flow, kernel.x, depth - 1)
        case Gather():
            entries = _entries_of(flow, kernel.x, depth - 1)
            return None if entries is None else _picked(entries, kernel.indices)
    return None


def _joined_entries(flow: Dataflow, parts: Variadic, depth: int) -> _Entries | None:
    entries: _Entries = []
    for part in parts:
        more = _entries_of(flow, part, depth)
        if more is None or len(entries) > _native.MAX_RANK:
            return None
        entries += more
    return entries


def _picked(entries: _Entries, indices: Value) -> _Entries | None:
    wanted, count = _constant_entries(indices) or [], len(entries)
    picked = [entries[at] for at in wanted if isinstance(at, int) and -count <= at < count]
    return picked if wanted and len(picked) == len(wanted) else None


def _constant_entries(value: Value) -> _Entries | None:
    contents = value.constant
    if contents is None or contents.size > _native.MAX_RANK:
        return None
    return list(contents.ravel().tolist())


def _sizes_of(shape: Shape) -> _Entries | None:
    if shape.x.rank is None:
        return None
    return [_Size(shape.x, axis) for axis in range(shape.x.rank)[shape.start : shape.end]]
