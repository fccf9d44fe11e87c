"""Strided views of memory that has no address yet."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, InvalidInput
from epkit_toolkit import broadcast_shape

Sizes: TypeAlias = tuple[int, ...]


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise InvalidInput(complaint)


class Buffer:
    """Memory that a plan will provide.

    Attributes:
        contents: Flat, if the host knows them: for a weight, or the result of shape arithmetic.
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
        """A tensor that the host knows. An array must not change afterwards."""
        array = np.asarray(values, dtype.numpy if dtype else None, order="C")
        buffer = Buffer(array.nbytes, array.reshape(-1))
        return Tensor(buffer, DataType.of(array.dtype), array.shape, dense_strides(array.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> Array | None:
        """The elements, if the host knows them."""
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
        varies = any(size > 1 and stride for size, stride in layout)
        return None if varies else contents[self.offset].item()

    @property
    def order(self) -> Sizes:
        """The axes from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        layout = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in layout)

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
