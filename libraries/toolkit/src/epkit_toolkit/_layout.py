"""Orders of axes, as Transpose's `perm` gives them."""

from __future__ import annotations

from collections.abc import Sequence


def channels_last(rank: int) -> tuple[int, ...]:
    """The order that takes an image from ONNX's layout (NCHW) to channels-last (NHWC)."""
    return (0, *range(2, rank), 1)


def channels_first(rank: int) -> tuple[int, ...]:
    """The order that takes a channels-last image back to ONNX's layout."""
    return (0, rank - 1, *range(1, rank - 1))


def permuted(items: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """A shape after a transpose. If `items` is an order too, the order that does both in turn."""
    return tuple(items[axis] for axis in order)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The order that undoes a transpose by `order`."""
    return tuple(map(order.index, range(len(order))))
