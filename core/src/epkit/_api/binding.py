"""Saying ahead of a run where its inputs are and where its outputs should go."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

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
from epkit._runtime.memory import OnDevice, copy_value, memory_of
from epkit.errors import InvalidInput
from epkit.sdk import DataType


class IOBinding:
    """Inputs and outputs for `run_with_iobinding`. Get one from `session.io_binding()`.

    Inputs are read when the run starts, not when they are bound.
    """

    def __init__(self, providers: Callable[[], Sequence[Provider]]) -> None:
        self._providers = providers
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, OrtValue | tuple[str, int]] = {}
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
            self._targets[name] = (device_type, device_id)
        elif element_type is None or shape is None:
            raise InvalidInput(f"output {name!r}: an address needs an element type and a shape")
        else:
            self._targets[name] = self._wrap(
                device_type, device_id, element_type, shape, buffer_ptr
            )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write into `ortvalue`."""
        if not isinstance(ortvalue, OrtValue):
            raise InvalidInput(
                f"output {name!r}: expected an OrtValue, not {type(ortvalue).__name__}"
            )
        self._targets[name] = ortvalue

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
        _synchronize(self._inputs.values())

    def synchronize_outputs(self) -> None:
        _synchronize(self._results or ())

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results = None

    def _device_outputs(self) -> set[str]:
        """The outputs bound to a device. The run itself downloads the others, with failover."""
        return {
            name
            for name, target in self._targets.items()
            if (target.device_name() if isinstance(target, OrtValue) else target[0]) != HOST_DEVICE
        }

    def _store(self, results: Sequence[OrtValue]) -> None:
        stored = []
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            try:
                stored.append(self._deliver(result, target))
            except InvalidInput as error:
                raise InvalidInput(f"output {name!r}: {error.cause}") from None
        self._results = stored

    def _deliver(self, result: OrtValue, target: OrtValue | tuple[str, int]) -> OrtValue:
        if isinstance(target, OrtValue):
            target.update_inplace(result)
            _synchronize([target])  # Its owner may read it by address, with a queue of their own.
            return target
        provider, value = self._memory(*target), result._value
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
        count = math.prod(shape)
        if dtype == DataType.STRING:
            raise InvalidInput("strings cannot be bound by address")
        if not isinstance(address, int) or not (0 if count else -1) < address < 2**64:
            raise InvalidInput(f"{address!r} is not an address")
        provider = self._memory(device_type, device_id)
        if provider is None:
            if not count:
                return OrtValue(np.empty(shape, dtype.numpy))
            memory = (ctypes.c_char * (count * dtype.numpy.itemsize)).from_address(address)
            return OrtValue(np.frombuffer(memoryview(memory), dtype.numpy).reshape(shape))
        with provider.guard("wrapping an address"):
            tensor = memory_of(provider).from_pointer(address, dtype, shape)
        if tensor is None:
            raise InvalidInput("its memory cannot be bound by address", provider=provider.name)
        return OrtValue(OnDevice(provider, tensor))


def _synchronize(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, OrtValue) and isinstance(value._value, OnDevice):
            value._value.synchronize()
