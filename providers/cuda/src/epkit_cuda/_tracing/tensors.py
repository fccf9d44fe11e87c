"""Strided views of memory that has no address yet."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, InvalidInput
from epkit_cuda._tracing.symbols import larger, varies
from epkit_toolkit import broadcast_shape

Sizes: TypeAlias = tuple[int, ...]

_SIZE_BOUNDS = {DataType.INT32: 2**31, DataType.INT64: 2**63}


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise InvalidInput(complaint)


class Buffer:
    """Memory that a plan will provide.

    Attributes:
        contents: Flat, if the host knows them: for a weight, or the result of shape arithmetic.
            They are Python objects if there are symbols among them.
        rearranged: The copies in other layouts that have been made of those contents.
        storage: Where those contents are on the device, once a kernel has needed them.
    """

    __slots__ = ("contents", "nbytes", "rearranged", "storage")

    def __init__(self, nbytes: int, contents: Array | None = None) -> None:
        self.nbytes = nbytes
        self.contents = contents
        self.rearranged: dict[Hashable, Tensor] = {}
        self.storage: Any = None


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """`strides` and `offset` count elements."""

    buffer: Buffer
    dtype: DataType
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @staticmethod
    def new(dtype: DataType, shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
        """A dense tensor. `order` lists its axes from the outermost in memory to the innermost."""
        buffer = Buffer(math.prod(shape) * dtype.numpy.itemsize)
        return Tensor(buffer, dtype, tuple(shape), dense_strides(shape, order))

    @staticmethod
    def of(values: Any, dtype: DataType | None = None) -> Tensor:
        """A tensor that the host knows. An array must not change afterwards.

        Symbols need a `dtype`, and stay symbols if that is int32 or int64.
        """
        array = np.asarray(values, order="C")
        assert dtype or not array.dtype.hasobject
        dtype = dtype or DataType.of(array.dtype)
        if not (array.dtype.hasobject and varies(array.flat) and are_sizes(array, dtype)):
            array = np.asarray(values, dtype.numpy, order="C")
        buffer = Buffer(array.size * dtype.numpy.itemsize, array.reshape(-1))
        return Tensor(buffer, dtype, array.shape, dense_strides(array.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> Array | None:
        """The elements, if the host knows them."""
        entries = self.entries
        return None if entries is None else entries.astype(self.dtype.numpy, copy=False)

    @property
    def entries(self) -> Array | None:
        """Like `known`, but symbols stay symbols, in an array of objects."""
        contents = self.buffer.contents
        if contents is None:
            return None
        strides = [stride * contents.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(
            contents[self.offset :], self.shape, strides, writeable=False
        )

    @property
    def number(self) -> Any:
        """The one number that every element equals, if the host knows it. Else `None`."""
        contents = self.buffer.contents
        if contents is None or self.size == 0:
            return None
        layout = zip(self.shape, self.strides, strict=True)
        moves = any(stride and size > 1 for size, stride in layout)
        return None if moves else contents.item(self.offset)

    @property
    def order(self) -> Sizes:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        layout = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(stride == wanted or size == 1 for size, stride, wanted in layout)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Tensor:
        return Tensor(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def transposed(self, *axes: int) -> Tensor:
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def moved(self, axis: int, place: int) -> Tensor:
        axes = list(range(len(self.shape)))
        place %= len(axes)
        axes.insert(place, axes.pop(axis))
        return self.transposed(*axes)

    def along(self, axis: int, indices: range) -> Tensor:
        """The part at `indices`, which are all within the axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = len(indices)
        shift = indices.start * strides[axis] if indices else 0
        strides[axis] *= indices.step if len(indices) > 1 else 1
        return self.view(shape, strides, shift)

    def between(self, axis: int, start: int, stop: int) -> Tensor:
        """Like `along` with `range(start, stop)`, for bounds that may be symbols."""
        shape = list(self.shape)
        shape[axis] = larger(stop - start, 0)
        return self.view(shape, self.strides, start * self.strides[axis] if shape[axis] else 0)

    def within(self, ranges: Sequence[range]) -> Tensor:
        part = self
        for axis, indices in enumerate(ranges):
            part = part.along(axis, indices)
        return part

    def broadcast(self, shape: Sizes) -> Tensor:
        if shape == self.shape:
            return self
        expect_broadcast(self.shape, shape)
        own = (
            0 if size == 1 else stride
            for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.view(shape, (*[0] * (len(shape) - len(self.shape)), *own))

    def reshaped(self, shape: Sequence[int]) -> Tensor | None:
        """The same elements in another shape, if strides can express that."""
        assert math.prod(shape) == self.size
        if self.size == 0:
            return self.view(shape, dense_strides(shape))
        sizes, (run_strides,) = merge_axes(self.shape, [self.strides])
        runs = list(zip(sizes, run_strides, strict=True))
        left, stride, strides = 1, 1, []
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(shape, strides[::-1])

    def as_type(self, dtype: DataType) -> Tensor:
        """The same bits, as another type of the same size."""
        if (known := self.known) is not None:
            return Tensor.of(np.array(known).view(dtype.numpy))
        return replace(self, dtype=dtype)


def are_sizes(entries: Array, dtype: DataType) -> bool:
    """Whether `dtype` is one in which models compute sizes, and holds all of these integers."""
    bound = _SIZE_BOUNDS.get(dtype)
    return bound is not None and all(-bound <= entry < bound for entry in entries.flat)


def expect_broadcast(shape: Sizes, target: Sizes) -> None:
    if broadcast_shape(shape, target) != target:
        raise InvalidInput(f"shape {shape} does not broadcast to {target}")


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Sizes:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def merge_axes(
    shape: Sequence[int], layouts: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Merge axes where all the strides allow it, in the same order. At least one is left."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in layouts]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, layouts, strict=True))
        if sizes and all(outer[-1] == strides[axis] * size for outer, strides in pairs):
            sizes[-1] *= size
            for outer, strides in pairs:
                outer[-1] = strides[axis]
        else:
            sizes.append(size)
            for outer, strides in pairs:
                outer.append(strides[axis])
    return (sizes, merged) if sizes else ([1], [[0] for _ in layouts])


def round_up(size: int, multiple: int) -> int:
    return count_pieces(size, multiple) * multiple


def count_pieces(size: int, piece: int) -> int:
    return -(-size // piece)
