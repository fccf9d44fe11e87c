"""What tracing produces."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from epkit_cuda._compiler.kernels import Kernel
from epkit_cuda._tracing.tensors import Tensor


class Special(enum.Enum):
    FAULT_ADDRESS = enum.auto()


Argument: TypeAlias = int | float | Tensor | Special | Sequence["Argument"] | None
"""A float is passed as f32, a tensor as its address and `None` as null. A sequence is a struct."""


class Launch(NamedTuple):
    """`nodes` and `result` are for profiles."""

    kernel: Kernel
    blocks: int
    block: tuple[int, int]
    arguments: Sequence[Argument]
    nodes: tuple[str, ...]
    result: Tensor
