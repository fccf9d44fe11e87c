"""Checking feeds, and putting them in the form that executables are promised."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from epkit._runtime.arrays import is_foreign_device_tensor, to_array
from epkit._runtime.memory import OnDevice, ValueHolder
from epkit._runtime.results import fits
from epkit.errors import InvalidInput
from epkit.sdk import Array, DataType, MapType, OptionalType, SequenceType, TensorType, ValueType

Adopt: TypeAlias = Callable[[object], OnDevice | None]
"""Wraps another library's tensor, if it is on the device of one of the session's providers."""


class InputCheck:
    """The check for one input.

    Attributes:
        dtype: An array of this type and of `last_shape` has passed before, so the full check is
            skipped for it. `None` if the input is no tensor of numbers.
    """

    __slots__ = ("dtype", "element_type", "has_default", "last_shape", "name", "shape", "type")

    def __init__(self, name: str, declared: ValueType | None, has_default: bool) -> None:
        self.name = name
        self.type = declared
        self.has_default = has_default
        self.dtype: np.dtype[Any] | None = None
        self.element_type: DataType | None = None
        self.last_shape: tuple[int, ...] | None = None
        self.shape = declared.shape if isinstance(declared, TensorType) else None
        if isinstance(declared, TensorType) and declared.dtype != DataType.STRING:
            self.dtype, self.element_type = declared.dtype.numpy, declared.dtype

    def accept(self, feed: Any, adopt: Adopt | None = None) -> Any:
        """The feed as a run holds it. It is copied only if it has to be."""
        if isinstance(feed, ValueHolder):
            feed = feed._value
        if type(feed) is OnDevice:
            tensor = feed.tensor
            shape = tuple(tensor.shape)
            if (
                adopt is not None
                and tensor.dtype is self.element_type
                and (shape == self.last_shape or self.shape is None or fits(shape, self.shape))
            ):
                self.last_shape = shape
                return feed
        elif (
            type(feed) is np.ndarray
            and feed.dtype is self.dtype
            and (flags := feed.flags).c_contiguous
            and flags.aligned
            and (
                (shape := feed.shape) == self.last_shape
                or self.shape is None
                or fits(shape, self.shape)
            )
        ):
            self.last_shape = shape
            return feed
        try:
            value = _accept(feed, self.type, adopt)
        except InvalidInput as error:
            raise InvalidInput(f"input {self.name!r}: {error.cause}") from None
        if isinstance(value, np.ndarray):
            self.last_shape = value.shape
        return value


def _accept(feed: Any, declared: ValueType | None, adopt: Adopt | None) -> Any:
    """Without `adopt`, the value is wanted on the host."""
    if isinstance(feed, ValueHolder):
        feed = feed._value
    if isinstance(declared, OptionalType):
        return None if feed is None else _accept(feed, declared.element, adopt)
    if isinstance(declared, SequenceType):
        if not isinstance(feed, list | tuple):
            raise InvalidInput(f"expected a list, for {declared}, and got {type(feed).__name__}")
        return [_accept(element, declared.element, None) for element in feed]
    if isinstance(declared, MapType):
        return _accept_map(feed, declared)

    if not isinstance(feed, np.ndarray) and is_foreign_device_tensor(feed):
        adopted = adopt(feed) if adopt else None
        if adopted is None:
            raise InvalidInput(
                f"the {type(feed).__name__} is on a device that no provider here uses"
            )
        feed = adopted
    if isinstance(feed, OnDevice):
        shape = tuple(feed.tensor.shape)
        if adopt is not None and _check_tensor(feed.tensor.dtype, shape, declared) == shape:
            return feed
        feed = feed.download()
    array = to_array(feed, None if declared is None else declared.dtype)
    shape = _check_tensor(DataType.of(array.dtype), array.shape, declared)
    return array if shape == array.shape else array.reshape(shape)


def _check_tensor(
    dtype: DataType, shape: tuple[int, ...], declared: TensorType | None
) -> tuple[int, ...]:
    """The shape to use, which differs only where one element is given for a scalar."""
    if declared is None:
        return shape
    if dtype != declared.dtype:
        raise InvalidInput(f"expected {declared.dtype.numpy} ({declared}), and got {dtype.numpy}")
    wanted = declared.shape
    if wanted is None:
        return shape
    if wanted == () and all(size == 1 for size in shape):  # onnxruntime lets these pass.
        return ()
    if not fits(shape, wanted):
        dims = ", ".join("?" if dim is None else str(dim) for dim in wanted)
        raise InvalidInput(f"expected shape [{dims}], and got {list(shape)}")
    return shape


def _accept_map(feed: object, declared: MapType) -> dict[Any, Any]:
    if not isinstance(feed, Mapping):
        raise InvalidInput(f"expected a dict, for {declared}, and got {type(feed).__name__}")
    keys = to_array(list(feed), declared.key)
    if keys.shape != (len(feed),):
        raise InvalidInput(f"the keys of {declared} must be single values")
    element = declared.value
    if not isinstance(element, TensorType):
        values = [_accept(value, element, None) for value in feed.values()]
    else:
        arrays: list[Array] = [
            to_array(value.item() if isinstance(value, np.generic) else value, element.dtype)
            for value in feed.values()
        ]
        values = [_accept(array, element, None) if array.ndim else array.item() for array in arrays]
    return dict(zip(keys.tolist(), values, strict=True))
