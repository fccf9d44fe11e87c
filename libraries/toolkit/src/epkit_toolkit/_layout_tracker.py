"""Keeping tensors channels-last from one image operator to the next."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeAlias, TypeVar

from epkit_toolkit._layout import channels_first, channels_last, permuted

_Tensor = TypeVar("_Tensor", bound=Hashable)
_Order: TypeAlias = tuple[int, ...]


def _skip_identity(source: _Tensor, order: _Order) -> _Tensor | None:
    return source if order == tuple(range(len(order))) else None


class LayoutTracker(Generic[_Tensor]):
    """Removes the transposes between operators whose kernels want their channels last.

    Lower each such operator between two calls of `transpose`, as if it stood alone:

        layouts = LayoutTracker(add_transpose)
        y = add_conv(layouts.transpose(x, channels_last(4)))
        y = layouts.transpose(y, channels_first(4))

    The next convolution's first transpose undoes this one's last, so it is given the result of
    `add_conv` itself. An operator that works in any layout asks which one its input came from:

        if order := layouts.preferred_order(y):
            z = add_relu(layouts.transpose(y, order))
            z = layouts.transpose(z, inverse_order(order))
        else:
            z = add_relu(y)

    The transposes that were bypassed stay in the provider's graph. When the graph is complete, drop
    the operations whose results nothing reads.

    Tensors are the provider's own objects, of any hashable type. Use one tracker for each graph.

    Args:
        emit: Adds a transpose of a tensor by an order to the graph, and returns the result.
        shortcut: Asked before `emit`. It returns the result if that needs no transpose, as when
            the tensor is a constant, or else `None`. It must handle the order that moves no axis,
            which is all that the default does.
    """

    def __init__(
        self,
        emit: Callable[[_Tensor, _Order], _Tensor],
        *,
        shortcut: Callable[[_Tensor, _Order], _Tensor | None] = _skip_identity,
    ) -> None:
        self._emit = emit
        self._shortcut = shortcut
        self._origins: dict[_Tensor, tuple[_Tensor, _Order]] = {}
        self._results: dict[tuple[_Tensor, _Order], _Tensor] = {}

    def transpose(self, tensor: _Tensor, order: Iterable[int]) -> _Tensor:
        """`tensor` with its axes in `order`.

        A transpose of a transpose becomes one transpose or none, and none is emitted twice.
        """
        source, order = tensor, tuple(order)
        origin = self._origins.get(tensor)
        if origin is not None and len(origin[1]) == len(order):
            source, order = origin[0], permuted(origin[1], order)
        result = self._results.get((source, order))
        if result is None:
            result = self._shortcut(source, order)
        if result is None:
            result = self._emit(source, order)
            self.record(result, source, order)
        self._results[source, order] = result
        return result

    def preferred_order(self, *tensors: _Tensor) -> _Order | None:
        """The order that takes the first of `tensors` that came from channels-last back there.

        Transposing that tensor by it costs nothing. `None` if no tensor came from channels-last.
        """
        for _, order in filter(None, map(self._origins.get, tensors)):
            if len(order) > 2 and order == channels_first(len(order)):
                return channels_last(len(order))
        return None

    def origin(self, tensor: _Tensor) -> tuple[_Tensor, _Order] | None:
        """The tensor and the order that `tensor` is the transpose of, if it is one."""
        return self._origins.get(tensor)

    def record(self, result: _Tensor, source: _Tensor, order: Iterable[int]) -> None:
        """Note that `result`, which `emit` did not make, is `source` transposed by `order`."""
        self._origins[result] = (source, tuple(order))
