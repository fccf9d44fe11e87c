"""What the operators that rearrange a tensor make of a concrete shape.

Each function raises `InvalidInput` for arguments that do not fit the shape.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from epkit.errors import InvalidInput
from epkit.sdk import Array, Node


def normalized_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Distinct axes, counted from the front."""
    given = [int(axis) for axis in axes]
    if not all(-rank <= axis < rank for axis in given):
        raise InvalidInput(f"axes {given} are out of range for rank {rank}")
    counted = [axis % rank for axis in given]
    if len(set(counted)) < len(counted):
        raise InvalidInput(f"axes {given} name an axis twice")
    return counted


def reduced_axes(node: Node, rank: int, axes: Array | None = None) -> list[int]:
    """The axes that one of the Reduce operators folds, given its second operand."""
    if axes is not None and axes.size:
        return normalized_axes(axes.ravel(), rank)
    return [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    sizes = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if size < 0 or (size != 1 and sizes[axis] not in (1, size)):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise InvalidInput(f"shapes {listed} do not broadcast")
            if size != 1:
                sizes[axis] = size
    return tuple(sizes)


def reshaped(node: Node, shape: Sequence[int], operand: Array | None = None) -> tuple[int, ...]:
    """The result's shape for Reshape, Flatten, Squeeze or Unsqueeze, given the second operand."""
    listed: list[int] = [] if operand is None else operand.ravel().tolist()
    if node.op == "Reshape":
        return _resolved(shape, listed, allow_zero=node.attributes.get("allowzero", 0))
    if node.op == "Flatten":
        axis = node.attributes["axis"]
        if abs(axis) > len(shape):
            raise InvalidInput(f"axis {axis} is out of range for rank {len(shape)}")
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if node.op == "Unsqueeze":
        rank, sizes = len(shape) + len(listed), iter(shape)
        added = normalized_axes(listed, rank)
        return tuple(1 if axis in added else next(sizes) for axis in range(rank))
    if not listed:
        return tuple(size for size in shape if size != 1)
    dropped = {normalized_axes([axis], len(shape))[0] for axis in listed}  # One may be repeated.
    if any(shape[axis] != 1 for axis in dropped):
        raise InvalidInput(f"axes {listed} of shape {tuple(shape)} are not all of size 1")
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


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
        size = shape[axis]
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        ranges[axis] = range(size)[max(start, -size) : end : step]
    return ranges


def pad_margins(rank: int, pads: Array, axes: Array | None = None) -> list[tuple[int, int]]:
    """What Pad adds before and after each axis. A negative margin crops."""
    chosen = normalized_axes(range(rank) if axes is None else axes.ravel(), rank)
    if pads.size != 2 * len(chosen):
        raise InvalidInput(f"{pads.size} pads are not for {len(chosen)} axes")
    margins = [(0, 0)] * rank
    for axis, before, after in zip(chosen, *pads.reshape(2, len(chosen)).tolist(), strict=True):
        margins[axis] = before, after
    return margins


def range_length(start: float, limit: float, delta: float) -> int:
    """The number of elements that Range gives."""
    if delta == 0 or not math.isfinite(steps := (limit - start) / delta):
        raise InvalidInput(f"there is no range from {start} to {limit} in steps of {delta}")
    return max(0, int(-((start - limit) // delta)) if isinstance(delta, int) else math.ceil(steps))


def _resolved(shape: Sequence[int], wanted: list[int], allow_zero: bool) -> tuple[int, ...]:
    sizes = [
        shape[axis] if size == 0 and not allow_zero and axis < len(shape) else size
        for axis, size in enumerate(wanted)
    ]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes[sizes.index(-1)] = math.prod(shape) // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(shape):
        raise InvalidInput(f"a tensor of shape {tuple(shape)} cannot be reshaped to {wanted}")
    return tuple(sizes)
