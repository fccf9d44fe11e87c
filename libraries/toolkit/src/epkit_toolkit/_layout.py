"""Orders of axes, as Transpose's `perm` gives them."""

from __future__ import annotations

from collections.abc import Sequence


def channels_last(rank: int) -> tuple[int, ...]:
    """What takes an image from ONNX's layout to one with its channels last."""
    return (0, *range(2, rank), 1)


def channels_first(rank: int) -> tuple[int, ...]:
    """What takes it back."""
    return (0, rank - 1, *range(1, rank - 1))


def permuted(items: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """A shape after a transpose. Or, for two orders, the one that does the work of both."""
    return tuple(items[axis] for axis in order)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """What undoes a transpose."""
    return tuple(map(order.index, range(len(order))))
