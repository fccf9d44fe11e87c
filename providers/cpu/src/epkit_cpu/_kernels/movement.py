"""Kernels that move elements without looking at them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import DataType, Value
from epkit_cpu._kernel import Kernel, Unary, Variadic


class Identity(Kernel):
    x: Value | None


class Size(Unary): ...


class Shape(Unary):
    _: KW_ONLY
    start: int = 0
    end: int | None = None


class Reshape(Unary):
    shape: Value | None  # It was optional before opset 5.
    _: KW_ONLY
    allowzero: bool = False

    ignores = ("shape",)


class Flatten(Unary):
    _: KW_ONLY
    axis: int = 1


class Squeeze(Unary):
    axes: Value | None = None

    ignores = ("axes",)


class Unsqueeze(Unary):
    axes: Value

    ignores = ("axes",)


class Transpose(Unary):
    _: KW_ONLY
    perm: Sequence[int] = ()


class ChannelsLast(Unary):
    """Moves axis 1 to the end, in a tensor whose rank is known only at run time."""


class ChannelsFirst(Unary):
    """The inverse of `ChannelsLast`."""


class Concat(Kernel):
    parts: Variadic
    _: KW_ONLY
    axis: int


class Split(Unary):
    split: Value | None = None
    _: KW_ONLY
    axis: int = 0
    num_outputs: int | None = None

    ignores = ("split",)


class Slice(Unary):
    starts: Value
    ends: Value
    axes: Value | None = None
    steps: Value | None = None

    ignores = ("starts", "ends", "axes")


class Pad(Unary):
    pads: Value
    value: Value | None = None
    axes: Value | None = None
    _: KW_ONLY
    mode: str = "constant"

    ignores = ("pads", "value")


class Expand(Unary):
    shape: Value


class Tile(Unary):
    repeats: Value


class Trilu(Unary):
    diagonal: Value | None = None
    _: KW_ONLY
    upper: bool = True


class UnfoldTensor(Unary):
    _: KW_ONLY
    size: int
    dim: int = -1
    step: int = 1


class BlockMove(Unary):
    _: KW_ONLY
    blocksize: int
    mode: str = "DCR"


class DepthToSpace(BlockMove): ...


class SpaceToDepth(BlockMove): ...


class BitPacking(Unary):
    _: KW_ONLY
    axis: int = -1
    bits: int | None = None
    radix: int | None = None
    group_size: int | None = None


class Pack(BitPacking):
    _: KW_ONLY
    output_type: int = int(DataType.UINT8)


class Unpack(BitPacking):
    count: Value
