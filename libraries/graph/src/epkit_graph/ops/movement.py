"""Operators that move elements without looking at them.

The public functions take concrete shapes, and raise `InvalidInput` for arguments that do not fit.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops.dims import (
    as_dims,
    broadcast,
    broadcast_shape,
    concrete,
    normalized_axes,
    quotient,
    total,
)
from epkit_graph.ops.facts import (
    Dims,
    Entries,
    Entry,
    Inputs,
    Size,
    dims_of,
    entries_of,
    fact_at,
    unknown_dims,
    vector_of,
)
from epkit_graph.ops.rule import Rule, Rules, bounded, same_entries, same_rank


def reshaped(node: Node, shape: Sequence[int], operand: Array | None = None) -> tuple[int, ...]:
    """The result's shape for Reshape, Flatten, Squeeze or Unsqueeze, given the second operand."""
    listed: list[int] = [] if operand is None else operand.ravel().tolist()
    if node.op == "Reshape":
        # An empty tensor may be given zeros beyond its own rank.
        source = (*shape, *[0] * len(listed)) if 0 in shape else tuple(shape)
        dims = _reshaped_dims(node, source, tuple(listed))
        if dims is None or not all(isinstance(size, int) and size >= 0 for size in dims):
            raise InvalidInput(f"a tensor of shape {tuple(shape)} cannot be reshaped to {listed}")
        return concrete(dims)
    if node.op == "Flatten":
        axis = node.attributes["axis"]
        if abs(axis) > len(shape):
            raise InvalidInput(f"axis {axis} is out of range for rank {len(shape)}")
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    change = _unsqueezed if node.op == "Unsqueeze" else _squeezed
    return concrete(change(tuple(shape), listed))


def _reshaped_dims(node: Node, source: Dims | None, target: Entries | None) -> Dims | None:
    if target is None or target.count(-1) > 1:
        return None
    zero_copies = not node.attributes.get("allowzero")
    dims: list[int | Size] = []
    for axis, entry in enumerate(target):
        copied = source[axis] if source is not None and axis < len(source) else None
        if entry is None or entry == -1:
            dims.append(Size())
        elif zero_copies and entry == 0:
            dims.append(Size() if copied is None else copied)
        elif zero_copies and isinstance(entry, Size) and entry is not copied:
            dims.append(Size(entry.name))  # If it is zero, the input's size is copied.
        else:
            dims.append(entry)
    if source is None:
        return tuple(dims)
    if -1 in target:
        axis = target.index(-1)
        dims[axis] = quotient(source, dims[:axis] + dims[axis + 1 :])
    known = [dim for dim in (*source, *dims) if isinstance(dim, int)]
    is_static = len(known) == len(source) + len(dims)
    if is_static and math.prod(known[: len(source)]) != math.prod(known[len(source) :]):
        return None
    return tuple(dims)


def _unsqueezed(source: Dims, axes: Sequence[int]) -> Dims:
    rank, kept = len(source) + len(axes), iter(source)
    added = normalized_axes(axes, rank)
    return tuple(1 if axis in added else next(kept) for axis in range(rank))


def _squeezed(source: Dims, axes: Sequence[int]) -> Dims:
    if not axes:
        return tuple(size for size in source if size != 1)
    dropped = {normalized_axes([axis], len(source))[0] for axis in axes}  # One may be repeated.
    if any(isinstance(source[axis], int) and source[axis] != 1 for axis in dropped):
        raise InvalidInput(f"axes {axes} of shape {source} are not all of size 1")
    return tuple(size for axis, size in enumerate(source) if axis not in dropped)


def _reshape_shape(node: Node, inputs: Inputs) -> Dims | None:
    return _reshaped_dims(node, dims_of(inputs), vector_of(inputs, 1))


def _unsqueeze_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, axes = dims_of(inputs), vector_of(inputs, 1)
    if dims_of(inputs, 1) == () and (scalar := inputs[1]):
        axes = scalar.entries  # Not allowed, but common.
    if source is None or axes is None:
        return None
    known = [axis for axis in axes if isinstance(axis, int)]
    if len(known) == len(axes):
        with contextlib.suppress(InvalidInput):
            return _unsqueezed(source, known)
    return unknown_dims(len(source) + len(axes))


def _squeeze_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, axes = dims_of(inputs), vector_of(inputs, 1) if fact_at(inputs, 1) else ()
    if source is None or axes is None:
        return None
    # Without axes, the result depends on which of the sizes are 1.
    if not all(isinstance(each, int) for each in axes or source):
        return None
    return _squeezed(source, [axis for axis in axes if isinstance(axis, int)])


def _compute_reshape(node: Node, data: Array, operand: Array | None = None) -> Array:
    return data.reshape(reshaped(node, data.shape, operand))


def sliced(
    shape: Sequence[int],
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> list[range]:
    """The indices that Slice takes along each axis of `shape`."""
    chosen = normalized_axes(range(starts.size) if axes is None else axes.ravel(), len(shape))
    strides = [1] * starts.size if steps is None else steps.ravel().tolist()
    if not starts.size == ends.size == len(chosen) == len(strides) or 0 in strides:
        raise InvalidInput("starts, ends, axes and steps must be equally long, and no step zero")
    ranges = [range(size) for size in shape]
    bounds = zip(starts.ravel().tolist(), ends.ravel().tolist(), strict=True)
    for axis, step, (start, end) in zip(chosen, strides, bounds, strict=True):
        ranges[axis] = _slice_range(shape[axis], start, end, step)
    return ranges


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    # Going backwards from before the first element, Python takes nothing and ONNX takes it.
    return range(size)[max(start, -size) : end : step]


def _undisputed_range(size: int, start: int, end: int, step: int) -> range | None:
    """`_slice_range`, or `None` if the step is invalid or runtimes select different elements."""
    if step == 0 or (step < 0 and (start < -size or end >= 2**31 - 1)):
        return None
    return _slice_range(size, start, end, step)


def _slice_arguments(inputs: Inputs) -> list[tuple[Entry, ...]] | None:
    """The start, end, axis and step for each axis that is sliced."""
    starts, ends = vector_of(inputs, 1), vector_of(inputs, 2)
    if starts is None or ends is None:
        return None
    axes = vector_of(inputs, 3) if fact_at(inputs, 3) else range(len(starts))
    steps = vector_of(inputs, 4) if fact_at(inputs, 4) else (1,) * len(starts)
    if axes is None or steps is None or not len(starts) == len(ends) == len(axes) == len(steps):
        return None
    return list(zip(starts, ends, axes, steps, strict=True))


def slice_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, cuts = dims_of(inputs), _slice_arguments(inputs)
    if source is None:
        return None
    dims = list(source)
    seen = set()
    for start, end, axis, step in cuts if cuts is not None else [(None,) * 4]:
        if not isinstance(axis, int):
            return unknown_dims(len(source))
        if not -len(source) <= axis < len(source) or axis % len(source) in seen:
            return None
        seen.add(axis % len(source))
        size, dims[axis] = source[axis], Size()
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            if isinstance(size, Size):
                if (start, step) == (0, 1) and end >= 2**62:
                    dims[axis] = size
            elif (selected := _undisputed_range(size, start, end, step)) is not None:
                dims[axis] = len(selected)
    return tuple(dims)


def _slice_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    source, cuts = entries_of(inputs[0]), _slice_arguments(inputs)
    match cuts:
        case [(int(start), int(end), _, int(step))] if source is not None:
            selected = _undisputed_range(len(source), start, end, step)
            return None if selected is None else tuple(source[index] for index in selected)
    return None


def _compute_slice(node: Node, data: Array, *bounds: Any) -> Array:
    for axis, indices in enumerate(sliced(data.shape, *bounds)):
        data = data.take(list(indices), axis)
    return data


def _concat_shape(node: Node, inputs: Inputs) -> Dims | None:
    """An input that has no length along the axis is skipped, whatever its other sizes are."""
    parts = [fact.dims if fact else None for fact in inputs]
    known = [part for part in parts if part is not None]
    ranks, axis = set(map(len, known)), node.attributes.get("axis", 1)
    if len(ranks) != 1 or not -len(known[0]) <= axis < len(known[0]):
        return None
    (rank,) = ranks
    shapes = [unknown_dims(rank) if part is None else part for part in parts]
    candidates = [shape for shape in shapes if shape[axis] != 0] or shapes[:1]
    if certain := [shape for shape in candidates if isinstance(shape[axis], int)]:
        dims = [_all_of(sizes) for sizes in zip(*certain, strict=True)]
    else:
        # If all the inputs turn out to be empty, the first input's sizes are used.
        dims = [_one_of(sizes) for sizes in zip(shapes[0], *candidates, strict=True)]
    dims[axis] = total([shape[axis] for shape in candidates])
    return tuple(dims)


def _all_of(sizes: Dims) -> int | Size:
    """The best known of several sizes that must be equal: a number, else a named size."""
    numbers = [size for size in sizes if isinstance(size, int)]
    named = [size for size in sizes if isinstance(size, Size) and size.name]
    return (*numbers, *named, *sizes)[0]


def _one_of(sizes: Dims) -> int | Size:
    """A size that is one of these, though it is not known which."""
    if len(set(sizes)) == 1:
        return sizes[0]
    return Size(next((size.name for size in sizes if isinstance(size, Size) and size.name), None))


def _concat_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    joined: list[Entry] = []
    for fact in inputs:
        if (part := entries_of(fact)) is None:
            return None
        joined += part
    return tuple(joined)


def _compute_concat(node: Node, *inputs: Array) -> Array:
    axis = node.attributes.get("axis", 1)
    return np.concatenate([part for part in inputs if part.shape[axis]] or inputs[:1], axis)


def _split_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, axis = dims_of(inputs), node.attributes.get("axis", 0)
    if source is None or not -len(source) <= axis < len(source):
        return None
    return tuple(Size() if i == axis % len(source) else dim for i, dim in enumerate(source))


def _expand_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, target = dims_of(inputs), as_dims(vector_of(inputs, 1))
    return None if source is None or target is None else broadcast(source, target)


def _compute_expand(node: Node, data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, bounded(broadcast_shape(data.shape, shape.ravel().tolist())))


def pad_margins(rank: int, pads: Array, axes: Array | None = None) -> list[tuple[int, int]]:
    """What Pad adds before and after each axis. A negative margin crops."""
    chosen = normalized_axes(range(rank) if axes is None else axes.ravel(), rank)
    if pads.size != 2 * len(chosen):
        raise InvalidInput(f"{pads.size} pads are not for {len(chosen)} axes")
    margins = [(0, 0)] * rank
    for axis, before, after in zip(chosen, *pads.reshape(2, len(chosen)).tolist(), strict=True):
        margins[axis] = before, after
    return margins


def _shape_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    dims = inputs[0].dims if inputs[0] else None
    return dims and dims[node.attributes.get("start") : node.attributes.get("end")]


def _size_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    shape = inputs[0].static_shape if inputs[0] else None
    return None if shape is None else (math.prod(shape),)


RULES: Rules = {
    "CenterCropPad": Rule(fallback_shape=same_rank, shaping_inputs=(1,)),
    "Concat": Rule(shape=_concat_shape, entries=_concat_entries, compute=_compute_concat),
    "Expand": Rule(shape=_expand_shape, compute=_compute_expand),
    "Flatten": Rule(compute=_compute_reshape),
    "Identity": Rule(entries=same_entries, compute=lambda node, x: x),
    "Pad": Rule(fallback_shape=same_rank, shaping_inputs=(1, 3)),
    "Reshape": Rule(shape=_reshape_shape, entries=same_entries, compute=_compute_reshape),
    "Shape": Rule(entries=_shape_entries),
    "Size": Rule(entries=_size_entries),
    "Slice": Rule(shape=slice_shape, entries=_slice_entries, compute=_compute_slice),
    "Split": Rule(fallback_shape=_split_shape, shaping_inputs=(1,)),
    "Squeeze": Rule(shape=_squeeze_shape, entries=same_entries, compute=_compute_reshape),
    "Tile": Rule(fallback_shape=same_rank, shaping_inputs=(1,)),
    "Transpose": Rule(compute=lambda node, x: x.transpose(node.attributes.get("perm"))),
    "Unsqueeze": Rule(shape=_unsqueeze_shape, entries=same_entries, compute=_compute_reshape),
}
