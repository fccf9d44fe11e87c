"""Saying ahead of a run where its inputs are and where its outputs should go."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from epkit._api.values import (
    HOST_DEVICE,
    ElementType,
    OrtValue,
    open_memory,
    read_type_and_shape,
    upload,
)
from epkit._plugins import registry
from epkit._plugins.provider import Provider
from epkit._runtime.bound_outputs import BoundOutputs
from epkit._runtime.memory import OnDevice, copy_value, memory_of, one_of_each_provider
from epkit.errors import DeviceError, InvalidInput
from epkit.sdk import DataType

if TYPE_CHECKING:
    from epkit._api.session import InferenceSession

_Target: TypeAlias = OrtValue | tuple[str, int]
"""A value to write an output into, or the type and number of the device to leave it on."""


_Memory = ctypes.c_char * sys.maxsize
"""Bytes from some address on. A type for each size would take longer to make than a small run."""


class _Outputs(NamedTuple):
    """What a run needs to know of the bound outputs.

    Attributes:
        on_device: Those bound to a device. The run itself downloads the others, with failover.
    """

    names: list[str]
    on_device: set[str]
    bound: BoundOutputs


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. Get one from `session.io_binding()`.

    Inputs are read when the run starts, not when they are bound. To update state in place, bind
    the same memory as an input and as an output.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._providers = session._epkit_providers
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, _Target] = {}
        self._summary: _Outputs | None = None
        self._awaited: list[OnDevice] = []
        self._results: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind memory by its address. It must be dense, large enough, and outlive the runs."""
        self._inputs[name] = self._wrap(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_output(
        self,
        name: str,
        device_type: str = HOST_DEVICE,
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have each run leave a new value on a device or, with an address, write there."""
        if buffer_ptr is None:
            self._memory(device_type, device_id)
            self._set_target(name, (device_type, device_id))
        elif element_type is None or shape is None:
            raise InvalidInput(f"output {name!r}: an address needs an element type and a shape")
        else:
            value = self._wrap(device_type, device_id, element_type, shape, buffer_ptr)
            self._set_target(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write into `ortvalue`."""
        if not isinstance(ortvalue, OrtValue):
            raise InvalidInput(
                f"output {name!r}: expected an OrtValue, not {type(ortvalue).__name__}"
            )
        self._set_target(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs, in the order in which they were first bound."""
        if self._results is None:
            raise InvalidInput("there are no outputs yet: call run_with_iobinding first")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = (each._value for each in self.get_outputs())
        return [
            each.download() if isinstance(each, OnDevice) else copy_value(each) for each in values
        ]

    def synchronize_inputs(self) -> None:
        """Wait for all work on the inputs' devices, that of other libraries included."""
        for each in _to_await(self._inputs.values()):
            each.synchronize_device()

    def synchronize_outputs(self) -> None:
        for each in _to_await(self._results or ()):
            each.synchronize_device()

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._awaited.clear()
        self._summary = self._results = None

    def _set_target(self, name: str, target: _Target) -> None:
        if self._targets.get(name) != target:  # Decoders bind the same again for every token.
            self._targets[name], self._summary = target, None

    def _outputs(self) -> _Outputs:
        if self._summary is None:
            on_device, buffers = set(), {}
            for position, (name, target) in enumerate(self._targets.items()):
                if isinstance(target, tuple):
                    if target[0] != HOST_DEVICE:
                        on_device.add(name)
                elif isinstance(value := target._value, (np.ndarray, OnDevice)):
                    buffers[position] = value
                    if isinstance(value, OnDevice):
                        on_device.add(name)
            self._awaited = _to_await(self._targets.values())
            self._summary = _Outputs(list(self._targets), on_device, BoundOutputs(buffers))
        return self._summary

    def _store(self, results: Sequence[Any]) -> None:
        """Put each result where it is bound, unless the run has written it there."""
        stored = []
        try:
            for (name, target), result in zip(self._targets.items(), results, strict=True):
                if isinstance(target, OrtValue) and result is target._value:
                    stored.append(target)
                else:
                    stored.append(self._deliver(name, OrtValue(result), target))
            for each in self._awaited:  # Their owner may read them on another queue.
                each.synchronize()
        except DeviceError as error:
            error.cause += "; the bound outputs, and any state in them, are now undefined"
            raise
        self._results = stored

    def _deliver(self, name: str, result: OrtValue, target: _Target) -> OrtValue:
        try:
            if not isinstance(target, OrtValue):
                return self._moved(result, *target)
            target.update_inplace(result)
            return target
        except InvalidInput as error:
            raise InvalidInput(f"output {name!r}: {error.cause}") from None

    def _moved(self, result: OrtValue, device_type: str, device_id: int) -> OrtValue:
        provider, value = self._memory(device_type, device_id), result._value
        here = value.location if isinstance(value, OnDevice) else None
        if here is (provider.device_state if provider else None):
            return result
        return OrtValue(upload(provider, result.numpy()))

    def _memory(self, device_type: str, device_id: int) -> Provider | None:
        """The session's own provider where it fits, since it may have been given options."""
        if device_type != HOST_DEVICE:
            name = registry.resolve(device_type)
            for provider in self._providers():
                if provider.name == name and provider.device.index == device_id:
                    return None if provider.memory is None else provider
        return open_memory(device_type, device_id)

    def _wrap(
        self,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        sizes: Sequence[int],
        address: int,
    ) -> OrtValue:
        dtype, shape = read_type_and_shape(element_type, sizes)
        is_empty = 0 in shape
        if dtype == DataType.STRING:
            raise InvalidInput("strings cannot be bound by address")
        if not isinstance(address, int) or not (-1 if is_empty else 0) < address < 2**64:
            raise InvalidInput(f"{address!r} is not an address")
        provider = self._memory(device_type, device_id)
        if provider is None:
            if is_empty:
                return OrtValue(np.empty(shape, dtype.numpy))
            memory = memoryview(_Memory.from_address(address))
            return OrtValue(np.ndarray(shape, dtype.numpy, memory))
        with provider.guard("wrapping an address"):
            tensor = memory_of(provider).from_pointer(address, dtype, shape)
        if tensor is None:
            raise InvalidInput("its memory cannot be bound by address", provider=provider.name)
        return OrtValue(OnDevice.checked(provider, tensor, is_borrowed=True))


def _to_await(values: Iterable[object]) -> list[OnDevice]:
    return one_of_each_provider(value._value for value in values if isinstance(value, OrtValue))
