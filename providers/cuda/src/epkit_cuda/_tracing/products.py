"""Matrix products and convolutions not yet launched, so that later operators can be fused in."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from epkit.sdk import DataType
from epkit_cuda._compiler.kernels import Kernel
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.tensors import Sizes, Tensor


class ActivationKind(enum.IntEnum):
    """Numbered as in kernels/epilogue.cuh."""

    NONE = 0
    CLAMP = 1
    LEAKY = 2
    GELU = 3
    GELU_TANH = 4
    SWISH = 5
    HARD_SWISH = 6


class Activation(NamedTuple):
    kind: ActivationKind = ActivationKind.NONE
    first: float = 0.0
    second: float = 0.0


@dataclass(slots=True, eq=False, kw_only=True)
class Product:
    """`activation(scale * sums + bias + residual)`, from a kernel that takes an Epilogue last.

    Attributes:
        order: The layout of the dense result. The bias goes along its innermost axis.
        nodes: The names of the nodes whose work it does.
        result: Set once it has been launched.
    """

    kernel: Kernel
    blocks: int
    arguments: Sequence[Argument]
    dtype: DataType
    shape: Sizes
    order: Sizes
    scale: float = 1.0
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation = Activation()  # noqa: RUF009 - it is immutable
    nodes: tuple[str, ...] = ()
    result: Tensor | None = None

    @property
    def is_open(self) -> bool:
        """Whether more operators can be fused into it."""
        return self.result is None and self.activation.kind is ActivationKind.NONE

    def epilogue(self, output: Tensor) -> Argument:
        kind, first, second = self.activation
        return (
            output,
            self.bias,
            self.residual,
            float(self.scale),
            kind,
            float(first),
            float(second),
        )
