"""The tensors that motifs start from, and the other operands of their elementwise operators."""

from __future__ import annotations

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Shape, Tensor


def is_rows(x: Tensor) -> bool:
    """Whether x has features along its last axis."""
    return 2 <= x.rank <= 4 and isinstance(x.shape[-1], int)


def is_image(x: Tensor) -> bool:
    """A batch, channels, and up to three spatial axes."""
    return 3 <= x.rank <= 5 and isinstance(x.shape[1], int)


def width(b: Builder) -> int:
    """A number of features: below, at or above the width of a vector register."""
    return b.chance.choose(1, 2, 3, 4, 4, 6, 8, 8, 12, 16, 16, 17, 24, 32, 33, 48)


def new_rows(b: Builder) -> Tensor:
    """Sometimes square, since only then does a wrong axis still give the right shape."""
    features = width(b)
    length = min(features, 16) if b.chance.happens(0.25) else b.free_size(1, 9)
    leading = [b.free_size(1, 3) for _ in range(b.chance.choose(0, 1, 1, 1, 2))]
    return b.data((*leading, length, features))


def new_image(b: Builder) -> Tensor:
    rank, channels = b.chance.choose(1, 2, 2, 2, 2, 2, 2, 3), min(width(b), 24)
    sizes = [b.free_size(*{1: (2, 30), 2: (2, 10), 3: (2, 4)}[rank]) for _ in range(rank)]
    if b.chance.happens(0.2) and channels <= 8 and rank < 3:
        sizes = [channels] * rank
    return b.data((b.free_size(1, 2), channels, *sizes))


def along(b: Builder, x: Tensor, axis: int) -> Shape:
    """The shape of an operand with a value for each index along `axis`, or of a near miss."""
    if b.chance.deviates(3):
        return broadcasting(b, x)
    axis %= x.rank
    leading = (1,) * b.chance.choose(0, axis)
    return (*leading, x.shape[axis], *(1,) * (x.rank - 1 - axis))


def broadcasting(b: Builder, x: Tensor) -> Shape:
    """Any shape that broadcasts with x. It may add an axis, or stretch one."""
    sizes = [
        b.chance.choose(1, 1, size) if size != 1 else b.chance.choose(1, 1, 2) for size in x.shape
    ]
    if x.rank < 5 and b.chance.happens(0.2):
        return (b.chance.choose(1, 2), *sizes)
    return tuple(sizes[b.chance.between(0, x.rank) :])
