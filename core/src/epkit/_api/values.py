"""`OrtValue`: a value that users hold, on the host or on a device."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from epkit._plugins import registry
from epkit._plugins.provider import Provider, open_provider
from epkit._plugins.status import list_providers
from epkit._runtime.arrays import DLPACK_HOST, is_foreign_device_tensor, to_array
from epkit._runtime.memory import OnDevice, ValueHolder, adopt, new_array, type_and_shape
from epkit.errors import InvalidInput, InvalidOption, SessionClosed
from epkit.sdk import Array, DataType, Settings, Unavailable
from epkit_graph.support.concurrency import Lock

if TYPE_CHECKING:
    import numpy.typing as npt

ElementType: TypeAlias = "npt.DTypeLike | int"
"""A numpy type, or the number of an ONNX element type."""

HOST_DEVICE = "cpu"
"""What onnxruntime calls the host's memory."""

_HELD_AS_BITS = frozenset(
    each for each in DataType if each.name.startswith(("FLOAT8", "FLOAT16", "BFLOAT16"))
)


def read_type_and_shape(
    element_type: ElementType, shape: Sequence[int]
) -> tuple[DataType, tuple[int, ...]]:
    try:
        return _checked(cast("Hashable", element_type), tuple(map(operator.index, shape)))
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"no tensor has type {element_type!r} and shape {shape!r}: {error}"
        ) from None


@functools.lru_cache(maxsize=256, typed=True)  # A decoder binds dozens of one shape for each token.
def _checked(element_type: Any, sizes: tuple[int, ...]) -> tuple[DataType, tuple[int, ...]]:
    if element_type is None:
        raise ValueError("the element type is missing")
    if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) >= 2**60:
        raise ValueError("a size is negative or too large")
    is_number = isinstance(element_type, int)
    return DataType(element_type) if is_number else DataType.of(np.dtype(element_type)), sizes


_shared: dict[tuple[object, ...], Provider] = {}
_shared_lock = Lock()


def open_memory(
    device_type: str, device_id: int, options: Mapping[str, object] | None = None
) -> Provider | None:
    """The provider whose memory holds tensors that belong to no session; `None` for the host."""
    if device_type == HOST_DEVICE:
        return None
    name = registry.resolve(device_type)
    given = {**({"device_id": device_id} if device_id else {}), **(options or {})}
    key = (name, registry.load(name), repr(sorted(given.items())))
    with _shared_lock:
        if key in _shared and _shared[key].device_state.has_restarted:
            _shared.pop(key).lease.retire()
        provider = _shared.get(key) or open_provider(name, given, Settings())
        if isinstance(provider, Unavailable):
            cause = f"cannot be used: {provider.cause}. Remedy: {provider.remedy}."
            raise InvalidOption(cause, provider=name)
        _shared[key] = provider
    return None if provider.memory is None else provider


def upload(provider: Provider | None, array: Array) -> Array | OnDevice:
    if provider is not None and array.dtype.hasobject:
        raise InvalidInput("a tensor of strings cannot live on a device")
    return array if provider is None else OnDevice.upload(provider, array)


def allocate(
    provider: Provider | None, dtype: DataType, shape: tuple[int, ...]
) -> Array | OnDevice:
    if provider is not None and dtype != DataType.STRING:
        return OnDevice.allocate(provider, dtype, shape)
    array = new_array(dtype, shape)
    array.fill("" if dtype == DataType.STRING else 0)
    return upload(provider, array)


class OrtValue(ValueHolder):
    """A value that may live on a device, and stays there from one run to the next.

    A device is named by its provider, such as `"cuda"`; `"cpu"` is the host. Make one with the
    static methods, or take one from `run_with_ort_values` or an `IOBinding`.
    """

    __slots__ = ("_hold",)

    def __init__(self, value: Any) -> None:
        if isinstance(value, OnDevice):
            self._hold = value.provider.lease.hold()  # The provider stays open while this lives.
            if self._hold is None:
                raise SessionClosed("the session that this device belongs to is closed")
        self._value = value

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: npt.ArrayLike,
        /,
        device_type: str = HOST_DEVICE,
        device_id: int = 0,
        *,
        options: Mapping[str, object] | None = None,
    ) -> OrtValue:
        """On the host, a contiguous array is shared and not copied.

        `options` are the provider's, such as `{"emulate": True}`.
        """
        return OrtValue(upload(open_memory(device_type, device_id, options), to_array(numpy_obj)))

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: Array, /, onnx_element_type: int) -> OrtValue:
        """Share an array that holds the bits of another type, such as bfloat16 in uint16."""
        array = to_array(data)
        dtype, _ = read_type_and_shape(onnx_element_type, ())
        is_bits = array.dtype.kind in "iu" and dtype.numpy.itemsize == array.itemsize
        if array.dtype != dtype.numpy and (not is_bits or dtype not in _HELD_AS_BITS):
            raise InvalidInput(f"an array of {array.dtype} cannot be taken for one of {dtype}")
        return OrtValue(array.view(dtype.numpy))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = HOST_DEVICE,
        device_id: int = 0,
        *,
        options: Mapping[str, object] | None = None,
    ) -> OrtValue:
        """A tensor with undefined contents."""
        dtype, sizes = read_type_and_shape(element_type, shape)
        return OrtValue(allocate(open_memory(device_type, device_id, options), dtype, sizes))

    @staticmethod
    def from_dlpack(data: object, /) -> OrtValue:
        """Share the memory of another library's tensor."""
        if isinstance(data, OrtValue):
            return data
        if not is_foreign_device_tensor(data):
            return OrtValue(to_array(data))
        # Those in use come first, since they may have been opened with options.
        for provider in itertools.chain(list(_shared.values()), _other_memories()):
            if (adopted := adopt(provider, data)) is not None:
                return OrtValue(adopted)
        raise InvalidInput(f"the {type(data).__name__} is on a device that no provider can use")

    def numpy(self) -> Array:
        """The array itself on the host, and a copy from a device."""
        self._type_and_shape()
        return self._value.download() if isinstance(self._value, OnDevice) else self._value

    def update_inplace(self, data: npt.ArrayLike | OrtValue) -> None:
        """Overwrite the tensor with one of the same type and shape."""
        dtype, shape = self._type_and_shape()
        source = data._value if isinstance(data, OrtValue) else to_array(data, dtype)
        if (found := type_and_shape(source)) != (dtype, shape):
            got = "no tensor" if found is None else f"{found[0]} of shape {list(found[1])}"
            raise InvalidInput(f"expected {dtype} of shape {list(shape)}, and got {got}")
        if isinstance(self._value, OnDevice):
            self._value.assign(source)
        elif self._value.flags.writeable:
            self._value[...] = source.download() if isinstance(source, OnDevice) else source
        else:
            raise InvalidInput("the array behind this OrtValue is read-only")

    def shape(self) -> list[int]:
        return list(self._type_and_shape()[1])

    def element_type(self) -> int:
        return int(self._type_and_shape()[0])

    def data_type(self) -> str:
        """Such as `"tensor(float)"`."""
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({self._type_and_shape()[0]})"

    def tensor_size_in_bytes(self) -> int:
        dtype, shape = self._type_and_shape()
        return dtype.numpy.itemsize * math.prod(shape)

    def device_name(self) -> str:
        return self._value.provider.name if isinstance(self._value, OnDevice) else HOST_DEVICE

    def data_ptr(self) -> int:
        if isinstance(self._value, OnDevice):
            return int(self._member("data_ptr")())
        return int(self.numpy().ctypes.data)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return type_and_shape(self._value) is not None

    def is_tensor_sequence(self) -> bool:
        value = self._value
        return isinstance(value, list) and all(isinstance(each, np.ndarray) for each in value)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **arguments: Any) -> Any:
        return self._member("__dlpack__")(**arguments)

    def __dlpack_device__(self) -> tuple[int, int]:
        if not isinstance(self._value, OnDevice):
            return DLPACK_HOST, 0
        kind, index = self._member("__dlpack_device__")()
        return kind, index

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"<OrtValue: {type(self._value).__name__}>"
        return f"<OrtValue: {self.data_type()} {self.shape()} on {self.device_name()}>"

    def _type_and_shape(self) -> tuple[DataType, tuple[int, ...]]:
        if (found := type_and_shape(self._value)) is None:
            raise InvalidInput(f"this OrtValue holds a {type(self._value).__name__}, not a tensor")
        return found

    def _member(self, name: str) -> Any:
        """A method of the tensor that exposes its memory. Waits for the work that fills it."""
        if not isinstance(self._value, OnDevice):
            return getattr(self.numpy(), name)
        if not hasattr(self._value.tensor, name):
            raise InvalidInput(f"its device tensors have no {name}", provider=self.device_name())
        self._value.synchronize()
        return getattr(self._value.tensor, name)


def _other_memories() -> Iterator[Provider]:
    for status in list_providers():
        if status.usable and hasattr(status.plugin, "epkit_memory"):
            yield from filter(None, [open_memory(status.name, 0)])
