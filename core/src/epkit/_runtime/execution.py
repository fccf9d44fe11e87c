"""Running a plan."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Sequence
from time import monotonic_ns
from typing import Any

import numpy as np

from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled
from epkit._planning.placement import HOST, Placement
from epkit._planning.plan import PerShape, Plan, Step
from epkit._plugins.provider import Provider
from epkit._runtime import control_flow
from epkit._runtime.memory import OnDevice, Resident, can_upload, copy_value, type_and_shape
from epkit._runtime.statistics import Statistics
from epkit.errors import Cancelled, ProviderError
from epkit.sdk import (
    Array,
    DataType,
    DeviceTensor,
    MapType,
    OptionalType,
    RunContext,
    SequenceType,
    TensorType,
    ValueType,
)
from epkit_graph.support.interruptions import reraise_interruption

next_run_id = itertools.count(1).__next__


class Run:
    """One attempt at a run.

    Its values are host arrays, lists, dicts and `None`, and a `Resident` for each tensor that has
    been on a device.

    Attributes:
        served: The providers that have been called.
        specializations: The placements of the per-shape plans that have been used.
    """

    __slots__ = ("_diagnostics", "_statistics", "context", "served", "specializations")

    def __init__(
        self, context: RunContext, diagnostics: SessionDiagnostics, statistics: Statistics
    ) -> None:
        self.context = context
        self.served: set[str] = set()
        self.specializations: dict[Plan, Placement] = {}
        self._diagnostics = diagnostics
        self._statistics = statistics

    def execute(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        """The plan's outputs, which may be its very inputs or constants."""
        values: list[Any] = [*inputs, *plan.initial[plan.input_count :]]
        for step in plan.steps:
            self.check_cancelled()
            action = step.action
            if isinstance(action, Compiled):
                results = self._call(action, plan, step, values)
            elif isinstance(action, PerShape):
                results = self._call_per_shape(action, plan, step, values)
            else:
                results = control_flow.drive(self, action, _share(step, values))
            for slot, result in zip(step.outputs, results, strict=True):
                values[slot] = result
            for slot in step.releases:
                values[slot] = None
        return [values[slot] for slot in plan.outputs]

    def check_cancelled(self) -> None:
        if self.context.cancel_flag[0]:
            raise Cancelled("the run was stopped, because RunOptions.terminate is set")

    def to_host(self, value: Any, name: str) -> Any:
        if not isinstance(value, Resident):
            return value
        if value.host is None:
            source, start = value.origin, monotonic_ns()
            assert source is not None
            value.host = source.download()
            self._note_copy(start, name, source.provider.name, HOST, value.host)
        return value.host

    def deliver(
        self, results: list[Any], names: Sequence[str], feeds: list[Any], may_stay: Container[str]
    ) -> list[Any]:
        """Results that the caller owns: none is a feed, a constant or another result.

        Executables always give new memory, so only what core has passed through needs a copy.
        Those named in `may_stay` are left on their device.
        """
        taken = {id(feed) for feed in feeds}
        taken.update(id(feed.origin) for feed in feeds if isinstance(feed, Resident))
        delivered = []
        for result, name in zip(results, names, strict=True):
            if isinstance(result, Resident):
                stays = name in may_stay and result.origin is not None
                result = result.origin if stays else self.to_host(result, name)
            shared = id(result) in taken or (
                isinstance(result, np.ndarray) and not result.flags.writeable
            )
            taken.add(id(result))
            delivered.append(copy_value(result) if shared else result)
        return delivered

    def _call(self, compiled: Compiled, plan: Plan, step: Step, values: list[Any]) -> list[Any]:
        provider, context = compiled.provider, self.context
        provider.check_device()
        inputs = []
        for slot, on_device in zip(step.inputs, compiled.device_inputs, strict=True):
            value = values[slot]
            if on_device and can_upload(value):
                value = values[slot] = Resident(value)
            if isinstance(value, Resident):
                name = plan.slots[slot].name
                value = (
                    self._to_device(value, provider, name)
                    if on_device
                    else self.to_host(value, name)
                )
            inputs.append(value)

        start = monotonic_ns()
        try:
            outputs = compiled.call(inputs, context)
        except Exception as error:
            reraise_interruption()
            raise provider.blame(f"running {compiled.name}", error)  # noqa: B904 - it sets the cause
        finally:
            self._statistics.counters[provider.name].nanoseconds += monotonic_ns() - start
            if context.profiling:
                self._diagnostics.partition(context, start, compiled.info)
        self.served.add(provider.name)
        return check_outputs(compiled, outputs)

    def _call_per_shape(
        self, action: PerShape, plan: Plan, step: Step, values: list[Any]
    ) -> list[Any]:
        inputs = _share(step, values)
        contents: dict[int, Array] = {}
        for position in action.constants:
            value = self.to_host(inputs[position], plan.slots[step.inputs[position]].name)
            if isinstance(value, np.ndarray):
                contents[position] = value
        shapes = tuple(type_and_shape(value) or type(value) for value in inputs)

        def specialize() -> Plan:
            declared = (plan.slots[slot].type for slot in step.inputs)
            types = dict(enumerate(map(_concrete_type, declared, inputs)))
            return action.specialize(types, {at: array.copy() for at, array in contents.items()})

        key = (shapes, *map(_fingerprint, contents.values()))
        with action.plans.use(key, specialize) as specialized:
            self.specializations[specialized] = specialized.placement
            rest = [value for position, value in enumerate(inputs) if position not in contents]
            return self.execute(specialized, rest)

    def _to_device(self, value: Resident, provider: Provider, name: str) -> DeviceTensor:
        there = value.devices.get(provider.device_state)
        if there is None:
            array = self.to_host(value, name)
            start = monotonic_ns()
            there = value.devices[provider.device_state] = OnDevice.upload(provider, array)
            self._note_copy(start, name, HOST, provider.name, array)
        return there.for_use_by(provider)

    def _note_copy(self, start: int, name: str, source: str, target: str, array: Array) -> None:
        if self.context.profiling:
            self._diagnostics.copy(self.context, start, name, source, target, array.nbytes)


def _share(step: Step, values: list[Any]) -> list[Any]:
    """The inputs of a step that runs plans of its own, wrapped to keep any copies to a device."""
    for slot in step.inputs:
        if can_upload(values[slot]):
            values[slot] = Resident(values[slot])
    return [values[slot] for slot in step.inputs]


def _concrete_type(declared: ValueType | None, value: object) -> ValueType:
    if not isinstance(declared, TensorType | None):
        return declared
    if (found := type_and_shape(value)) is not None:
        return TensorType(*found)
    if isinstance(value, dict):
        return MapType(_key_type(value), None)
    return OptionalType(None) if value is None else SequenceType(None)


def _key_type(mapping: dict[Any, Any]) -> DataType:
    return DataType.STRING if any(isinstance(key, str) for key in mapping) else DataType.INT64


def _fingerprint(array: Array) -> Hashable:
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def check_outputs(compiled: Compiled, outputs: object) -> list[Any]:
    """Check an executable's results, and give them the form that inputs are promised."""
    count = len(compiled.output_types)
    if not isinstance(outputs, list | tuple) or len(outputs) != count:
        got = len(outputs) if isinstance(outputs, list | tuple) else type(outputs).__name__
        raise _broken(compiled, f"must give a list of {count} outputs, and gave {got}")
    return [_check_output(compiled, index, output) for index, output in enumerate(outputs)]


def _check_output(compiled: Compiled, index: int, output: Any) -> Any:
    dtype = compiled.output_dtypes[index]
    if type(output) is np.ndarray and output.dtype is dtype and output.flags.carray:
        return output
    expected = compiled.output_types[index]
    wanted = expected.dtype if isinstance(expected, TensorType) else None
    if isinstance(output, np.ndarray | np.generic):
        output = np.asarray(output, object if output.dtype.kind in "UT" else None, order="C")
        if dtype is None or output.dtype == dtype:
            return output if output.flags.aligned else output.copy()
    elif isinstance(output, DeviceTensor) and compiled.provider.memory is not None:
        if wanted in (None, output.dtype):
            return Resident(OnDevice(compiled.provider, output))
    elif wanted is None and isinstance(output, list | tuple | dict | None):
        return list(output) if isinstance(output, tuple) else output
    got = (
        f"{type(output).__name__} of {output.dtype}"
        if hasattr(output, "dtype")
        else type(output).__name__
    )
    raise _broken(compiled, f"gave {got} as output {index}, which is a {expected or 'value'}")


def _broken(compiled: Compiled, how: str) -> ProviderError:
    return ProviderError(
        f"the executable of {compiled.name} {how}", provider=compiled.provider.name
    )
