"""Arithmetic on axes and sizes that several families share. Sizes may be unknown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from epkit_graph.errors import InvalidInput
from epkit_graph.ops.facts import (
    Dims,
    Entries,
    Size,
)


def normalized_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Distinct axes, counted from the front."""
    given = [int(axis) for axis in axes]
    if not all(-rank <= axis < rank for axis in given):
        raise InvalidInput(f"axes {given} are out of range for rank {rank}")
    counted = [axis % rank for axis in given]
    if len(set(counted)) < len(counted):
        raise InvalidInput(f"axes {given} name an axis twice")
    return counted


def concrete(dims: Dims) -> tuple[int, ...]:
    """The result of a function on `Dims` that was given only integers."""
    sizes = tuple([size for size in dims if isinstance(size, int)])
    assert len(sizes) == len(dims)
    return sizes


def as_dims(entries: Entries | None) -> Dims | None:
    """The shape that the elements of a vector describe."""
    return None if entries is None else tuple(Size() if e is None else e for e in entries)


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that all of these broadcast to. Raises `InvalidInput` if there is none."""
    return concrete(broadcast(*shapes))


def broadcast(*shapes: Sequence[int | Size]) -> Dims:
    """Like `broadcast_shape`, for sizes that may be unknown."""
    dims: list[int | Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(dims) - len(shape)):
            so_far = dims[axis]
            if size in (1, so_far):
                continue
            if isinstance(size, int):
                if size < 0 or (isinstance(so_far, int) and so_far != 1):
                    listed = " and ".join(str(tuple(each)) for each in shapes)
                    raise InvalidInput(f"shapes {listed} do not broadcast")
                dims[axis] = size
            elif isinstance(so_far, Size):  # Either may turn out to be 1.
                dims[axis] = Size(size.name if size.name == so_far.name else None)
            elif so_far == 1:
                dims[axis] = size
    return tuple(dims)


def quotient(dividend: Sequence[int | Size], divisor: Sequence[int | Size]) -> int | Size:
    unknown = [dim for dim in dividend if isinstance(dim, Size)]
    for dim in divisor:
        if isinstance(dim, Size):
            if dim not in unknown:
                return Size()
            unknown.remove(dim)
    above = math.prod(dim for dim in dividend if isinstance(dim, int))
    below = math.prod(dim for dim in divisor if isinstance(dim, int))
    if below <= 0 or above % below:
        return Size()
    if not unknown:
        return above // below
    return unknown[0] if len(unknown) == 1 and above == below else Size()


def total(lengths: Sequence[int | Size]) -> int | Size:
    numbers = [length for length in lengths if isinstance(length, int)]
    if len(numbers) == len(lengths):
        return sum(numbers)
    return lengths[0] if len(lengths) == 1 else Size()
