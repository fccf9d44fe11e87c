"""Values as users hold them: arrays from anything array-like, and `OrtValue`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from epkit._plugins import registry
from epkit._plugins.provider import Provider, open_provider
from epkit._plugins.status import list_providers
from epkit._session.memory import OnDevice, layout_of, memory_of, new_array
from epkit.errors import InvalidInput, InvalidOption, OutOfMemory, SessionClosed
from epkit.sdk import Array, DataType, Settings, Unavailable
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.lifetime import when_collected

if TYPE_CHECKING:
    import numpy.typing as npt

ElementType: TypeAlias = "npt.DTypeLike | int"
"""A numpy type, or the number of an ONNX element type."""

HOST_DEVICE = "cpu"
"""What onnxruntime calls the host's memory."""

_DLPACK_HOST = 1
_DLPACK_HOST_KINDS = (_DLPACK_HOST, 3, 11)  # Plain, and pinned by CUDA or ROCm.


def is_foreign_device_tensor(value: Any) -> bool:
    if not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_KINDS
    except Exception as error:
        reraise_interruption()
        raise InvalidInput(f"cannot tell where the {type(value).__name__} lives: {error}") from None


def to_array(value: Any, dtype: DataType | None = None) -> Array:
    """An aligned, C-contiguous array in native byte order, with strings as `str` objects.

    Lists and Python's scalars have no type of their own and become `dtype`, if they fit in it.
    """
    try:
        if isinstance(value, list | tuple | int | float | complex | str | bytes):
            array = _from_python(value, dtype)
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
        if array.dtype.kind in "OUST":
            return _as_strings(array, dtype)
        DataType.of(array.dtype.newbyteorder("="))
        if array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")
    except InvalidInput:
        raise
    except KeyError as error:
        raise InvalidInput(f"ONNX has no element type {error}") from None
    except MemoryError as error:
        raise OutOfMemory(f"a contiguous copy of the tensor does not fit: {error}") from None
    except Exception as error:  # Any library's `__array__` may have been called.
        reraise_interruption()
        raise InvalidInput(f"cannot make a tensor of the {type(value).__name__}: {error}") from None


def _from_python(value: Any, dtype: DataType | None) -> Array:
    if dtype == DataType.STRING:
        return np.array(value, dtype=object)
    array = np.array(value)
    if dtype is None or array.dtype == dtype.numpy or array.dtype.kind in "OUS":
        return array
    is_discrete = dtype == DataType.BOOL or "INT" in dtype.name
    if array.dtype.kind == "c" and dtype.numpy.kind != "c":
        raise InvalidInput(f"expected {dtype.numpy}, and got complex numbers")
    with np.errstate(all="ignore"):
        # Going by the original, since a mix of small and very large integers is guessed as floats.
        converted = (
            np.array(value, dtype.numpy) if dtype.numpy.kind in "iu" else array.astype(dtype.numpy)
        )
        if is_discrete and not np.array_equal(converted.astype(array.dtype), array):
            raise InvalidInput(f"the numbers do not all fit in {dtype.numpy}")
    return converted


def _as_strings(array: Array, wanted: DataType | None) -> Array:
    strings = np.empty(array.shape, object)
    flat = strings.reshape(-1)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            expected = "text" if wanted in (None, DataType.STRING) else f"{wanted} values"
            raise InvalidInput(f"expected {expected}, and got {type(item).__name__} objects")
        flat[index] = item.decode() if isinstance(item, bytes) else str(item)
    return strings


def read_layout(
    element_type: ElementType, shape: Sequence[int]
) -> tuple[DataType, tuple[int, ...]]:
    try:
        if isinstance(element_type, int):
            dtype = DataType(element_type)
        elif element_type is None:
            raise ValueError("the element type is missing")
        else:
            dtype = DataType.of(np.dtype(element_type))
        sizes = tuple(map(operator.index, shape))
        if any(size < 0 for size in sizes) or math.prod(filter(None, sizes)) >= 2**60:
            raise ValueError("a size is negative or too large")
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"no tensor has type {element_type!r} and shape {shape!r}: {error}"
        ) from None
    return dtype, sizes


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


class OrtValue:
    """A value that may live on a device, and stays there from one run to the next.

    A device is named by its provider, such as `"cuda"`; `"cpu"` is the host. Make one with the
    static methods, or take one from `run_with_ort_values` or an `IOBinding`.
    """

    __slots__ = ("__weakref__", "_value")

    def __init__(self, value: Any) -> None:
        if isinstance(value, OnDevice):
            lease = value.provider.lease
            if not lease.acquire():
                raise SessionClosed("the session that this device belongs to is closed")
            when_collected(self, lease.release)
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
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = HOST_DEVICE,
        device_id: int = 0,
        *,
        options: Mapping[str, object] | None = None,
    ) -> OrtValue:
        """A tensor with undefined contents."""
        layout = read_layout(element_type, shape)
        return OrtValue(allocate(open_memory(device_type, device_id, options), *layout))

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
        self._layout()
        return self._value.download() if isinstance(self._value, OnDevice) else self._value

    def update_inplace(self, data: npt.ArrayLike | OrtValue) -> None:
        """Overwrite the tensor with one of the same type and shape."""
        dtype, shape = self._layout()
        source = data._value if isinstance(data, OrtValue) else to_array(data, dtype)
        if (found := layout_of(source)) != (dtype, shape):
            got = "no tensor" if found is None else f"{found[0]} of shape {list(found[1])}"
            raise InvalidInput(f"expected {dtype} of shape {list(shape)}, and got {got}")
        if isinstance(self._value, OnDevice):
            self._value.assign(source)
        elif self._value.flags.writeable:
            self._value[...] = source.download() if isinstance(source, OnDevice) else source
        else:
            raise InvalidInput("the array behind this OrtValue is read-only")

    def shape(self) -> list[int]:
        return list(self._layout()[1])

    def element_type(self) -> int:
        return int(self._layout()[0])

    def data_type(self) -> str:
        """Such as `"tensor(float)"`."""
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({self._layout()[0]})"

    def tensor_size_in_bytes(self) -> int:
        dtype, shape = self._layout()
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
        return layout_of(self._value) is not None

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
            return _DLPACK_HOST, 0
        kind, index = self._member("__dlpack_device__")()
        return kind, index

    def __repr__(self) -> str:
        if not self.is_tensor():
            return f"<OrtValue: {type(self._value).__name__}>"
        return f"<OrtValue: {self.data_type()} {self.shape()} on {self.device_name()}>"

    def _layout(self) -> tuple[DataType, tuple[int, ...]]:
        if (layout := layout_of(self._value)) is None:
            raise InvalidInput(f"this OrtValue holds a {type(self._value).__name__}, not a tensor")
        return layout

    def _member(self, name: str) -> Any:
        """A method that hands the memory out, so the work that fills it is finished first."""
        if not isinstance(self._value, OnDevice):
            return getattr(self.numpy(), name)
        if not hasattr(self._value.tensor, name):
            raise InvalidInput(f"its device tensors have no {name}", provider=self.device_name())
        self._value.synchronize()
        return getattr(self._value.tensor, name)


def adopt(provider: Provider, foreign: object) -> OnDevice | None:
    """Another library's tensor as one of this provider's, if it lives on that device."""
    if provider.memory is None or provider.device_state.loss is not None:
        return None
    with provider.guard("importing a DLPack tensor"):
        tensor = memory_of(provider).from_dlpack(foreign)
    return None if tensor is None else OnDevice(provider, tensor)


def _other_memories() -> Iterator[Provider]:
    for status in list_providers():
        if status.usable and hasattr(status.plugin, "epkit_memory"):
            yield from filter(None, [open_memory(status.name, 0)])
