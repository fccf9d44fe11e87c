"""A QNN graph as plain data: tensors, and the operations between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Array

Sizes: TypeAlias = tuple[int, ...]
Type: TypeAlias = np.dtype[Any]

Parameter: TypeAlias = bool | int | float | np.int32 | Sequence[Any] | Array
"""An `int` is a uint32 to QNN, and a sequence is a tensor of them."""

FLOAT: Type = np.dtype(np.float32)
HALF: Type = np.dtype(np.float16)
INT: Type = np.dtype(np.int32)
BOOL: Type = np.dtype(np.bool_)


class Unsupported(Exception):
    """Why a node cannot go to QNN, in words that a user can act on."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Quantization:
    """A tensor's codes stand for `(code - zero_point) * scale`, with one pair or one per index.

    Attributes:
        bits: If not 0, the codes are this narrow, and HTP packs them.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None
    bits: int = 0


@dataclass(frozen=True, eq=False)
class Blocks:
    """A weight's narrow codes stand for `(code + offset) * scale`, with a pair for each block."""

    bits: int
    shape: Sizes
    scales_and_offsets: Array


@dataclass(eq=False)
class Tensor:
    """A constant if it has `contents`, and an input of the graph if it has no `producer` either."""

    shape: Sizes
    dtype: Type
    quantization: Quantization | None = None
    contents: Array | None = field(default=None, repr=False)
    producer: Operation | None = field(default=None, repr=False)
    blocks: Blocks | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def made_by(self, *types: str) -> Operation | None:
        """The producer, if it is of one of these types."""
        return self.producer if self.producer and self.producer.type in types else None

    def __str__(self) -> str:
        return f"{'quantized ' if self.quantization else ''}{self.dtype}{list(self.shape)}"


@dataclass(eq=False)
class Operation:
    """One QNN node. `nodes` names the model's nodes that it helps to compute."""

    type: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    parameters: Mapping[str, Parameter]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Guard:
    """A range that the host checks a tensor against, in each run.

    Attributes:
        of_indices: Leaving it is the caller's mistake, rather than a limit of the device.
        of_magnitudes: Signs do not count.
    """

    low: float
    high: float
    node: str
    of_indices: bool
    of_magnitudes: bool = False

    def breach(self, array: Array) -> float | None:
        """An element that lies outside the range, if there is one."""
        numbers = np.abs(array) if self.of_magnitudes else array
        extremes = (numbers.min().item(), numbers.max().item()) if array.size else ()
        return next((each for each in extremes if not self.low <= each <= self.high), None)

    def __str__(self) -> str:
        return f"the range from {self.low} to {self.high}"


def needed_for(results: Iterable[Tensor], operations: Sequence[Operation]) -> list[Operation]:
    """Those of `operations` that lead to `results`, in their order."""
    wanted = set(results)
    needed = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            needed.append(operation)
    return needed[::-1]
