"""Convolutions. Their images are channels-last, unless a class says otherwise."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Array, Value
from epkit_cpu._kernel import Kernel, Unary
from epkit_cpu._kernels.elementwise import Activated
from epkit_cpu._kernels.matmul import Reducible
from epkit_cpu._steps import Routine


class Windowed(Kernel):
    """A kernel with a sliding window. An empty list stands for ONNX's default."""

    _: KW_ONLY
    auto_pad: str = "NOTSET"
    ceil_mode: bool = False
    dilations: Sequence[int] = ()
    kernel_shape: Sequence[int] = ()
    pads: Sequence[int] = ()
    strides: Sequence[int] = ()


class Conv(Unary, Windowed, Activated, Reducible):
    """`activation(convolution * scale + bias + residual)`.

    Attributes:
        scale: A factor for each output channel. It needs constant float weights.
        winograd: The size of the output tiles of Winograd's method, or 0 for the direct method.
            They are squares for a kernel of 3 by 3, and lines of 4 for any other.
    """

    weights: Value
    bias: Value | None = None
    residual: Value | None = None
    _: KW_ONLY
    group: int = 1
    scale: Array | None = None
    winograd: int = 0


class ConvTranspose(Unary, Windowed, Reducible):
    weights: Value
    bias: Value | None = None
    _: KW_ONLY
    group: int = 1
    output_padding: Sequence[int] = ()
    output_shape: Sequence[int] = ()


class SeparableBlock(Unary):
    """Two or three `Conv` steps that are computed together.

    The first is depthwise, or with `expands` the second.
    """

    residual: Value | None = None
    _: KW_ONLY
    stages: Routine
    expands: bool
