"""Tensors in device memory, and moving them. Every move between devices goes through the host."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from epkit._plugins.plugin import DeviceState
from epkit._plugins.provider import Provider
from epkit.errors import OutOfMemory, ProviderError
from epkit.sdk import Array, DataType, DeviceMemory, DeviceTensor


class OnDevice:
    """A provider's tensor, together with the provider that can read it.

    Attributes:
        is_borrowed: The memory is the user's, so another tensor may cover it too.
    """

    __slots__ = ("is_borrowed", "provider", "tensor")

    def __init__(self, provider: Provider, tensor: DeviceTensor, is_borrowed: bool = False) -> None:
        self.provider = provider
        self.tensor = tensor
        self.is_borrowed = is_borrowed

    @staticmethod
    def checked(provider: Provider, tensor: object, *, is_borrowed: bool = False) -> OnDevice:
        """For what the provider's device memory has given."""
        if not isinstance(tensor, DeviceTensor):
            cause = f"its device memory gave {type(tensor).__name__}, not a DeviceTensor"
            raise ProviderError(cause, provider=provider.name)
        return OnDevice(provider, tensor, is_borrowed)

    @staticmethod
    def allocate(provider: Provider, dtype: DataType, shape: tuple[int, ...]) -> OnDevice:
        with provider.guard("allocating device memory"):
            return OnDevice.checked(provider, memory_of(provider).allocate(dtype, shape))

    @staticmethod
    def upload(provider: Provider, array: Array) -> OnDevice:
        memory, dtype = memory_of(provider), DataType.of(array.dtype)
        with provider.guard("copying to the device"):
            target = OnDevice.checked(provider, memory.allocate(dtype, array.shape))
            memory.upload(array, target.tensor)
        return target

    def download(self) -> Array:
        array = new_array(self.tensor.dtype, self.tensor.shape)
        with self.provider.guard("copying from the device"):
            memory_of(self.provider).download(self.tensor, array)
        return array

    def assign(self, source: Array | OnDevice) -> None:
        """Overwrite the tensor with one of the same type and shape, wherever that is."""
        if isinstance(source, OnDevice) and source.location is not self.location:
            source = source.download()
        with self.provider.guard("copying to the device"):
            if isinstance(source, OnDevice):
                memory_of(self.provider).copy(source.for_use_by(self.provider), self.tensor)
            else:
                memory_of(self.provider).upload(source, self.tensor)

    def duplicate(self) -> OnDevice:
        target = OnDevice.allocate(self.provider, self.tensor.dtype, tuple(self.tensor.shape))
        target.assign(self)
        return target

    def synchronize(self) -> None:
        with self.provider.guard("waiting for the device"):
            memory_of(self.provider).synchronize()

    def synchronize_device(self) -> None:
        with self.provider.guard("waiting for the device"):
            memory_of(self.provider).synchronize_device()

    def for_use_by(self, provider: Provider) -> DeviceTensor:
        """The tensor, for a provider on the same device whose queue of work may be another."""
        if provider is not self.provider:
            self.synchronize()
        return self.tensor

    @property
    def location(self) -> DeviceState:
        return self.provider.device_state


class Resident:
    """A tensor during a run, with the copies made of it so far, so that none is made twice.

    Attributes:
        origin: The tensor as it began, if that was on a device.
    """

    __slots__ = ("devices", "host", "origin")

    def __init__(self, original: Array | OnDevice) -> None:
        self.host = None if isinstance(original, OnDevice) else original
        self.origin = original if isinstance(original, OnDevice) else None
        self.devices = {self.origin.location: self.origin} if self.origin else {}


class ValueHolder:
    """The base of `OrtValue`: all that a run needs to know of one."""

    __slots__ = ("__weakref__", "_value")

    _value: Any


def adopt(provider: Provider, foreign: object) -> OnDevice | None:
    """Another library's tensor as one of this provider's, if it lives on that device."""
    if provider.memory is None or provider.device_state.loss is not None:
        return None
    with provider.guard("importing a DLPack tensor"):
        tensor = memory_of(provider).from_dlpack(foreign)
    return None if tensor is None else OnDevice.checked(provider, tensor, is_borrowed=True)


def one_of_each_provider(values: Iterable[object]) -> list[OnDevice]:
    return list({each.provider: each for each in values if isinstance(each, OnDevice)}.values())


def type_and_shape(value: Any) -> tuple[DataType, tuple[int, ...]] | None:
    """The element type and shape of a tensor wherever it lives, or `None` for any other value."""
    if isinstance(value, Resident):
        value = value.origin or value.host
    if isinstance(value, OnDevice):
        return value.tensor.dtype, tuple(value.tensor.shape)
    return (DataType.of(value.dtype), value.shape) if isinstance(value, np.ndarray) else None


def can_upload(value: object) -> bool:
    """Strings, sequences and maps stay on the host, whoever reads them."""
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def copy_value(value: Any) -> Any:
    if isinstance(value, list):
        return [copy_value(element) for element in value]
    if isinstance(value, dict):
        return {key: copy_value(element) for key, element in value.items()}
    if isinstance(value, OnDevice):
        return value.duplicate()
    return value.copy() if isinstance(value, np.ndarray) else value


def memory_of(provider: Provider) -> DeviceMemory:
    assert provider.memory is not None
    return provider.memory


def new_array(dtype: DataType, shape: tuple[int, ...]) -> Array:
    try:
        return np.empty(shape, dtype.numpy)
    except (MemoryError, ValueError) as error:
        raise OutOfMemory(f"cannot allocate a {dtype} tensor of shape {shape}: {error}") from None
