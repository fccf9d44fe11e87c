"""Running a plan."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled
from epkit._planning.placement import HOST, Placement
from epkit._planning.plan import PerShape, Plan, Step
from epkit._plugins.provider import Provider
from epkit._runtime import control_flow
from epkit._runtime.bound_outputs import NO_TARGETS, Targets
from epkit._runtime.memory import (
    OnDevice,
    Resident,
    can_upload,
    copy_value,
    memory_of,
    type_and_shape,
)
from epkit._runtime.results import check_outputs
from epkit._runtime.signature import Request
from epkit._runtime.statistics import Statistics
from epkit._runtime.step_targets import StepTargets, targets_by_step
from epkit._runtime.thrashing import NewPlan
from epkit.errors import Cancelled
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

    Its values are host arrays, tensors `OnDevice`, lists, dicts and `None`. A tensor that has to
    be copied to another place becomes a `Resident`.

    Attributes:
        served: The providers that have been called.
        specializations: The placements of the per-shape plans that have been used.
        new_plans: The per-shape plans that had to be made.

    Args:
        overwritten: Gains the name of each input that is given out to be updated in place, and
            whether the run can be redone on what is left of it.
    """

    __slots__ = (
        "_diagnostics",
        "_overwritten",
        "_statistics",
        "context",
        "new_plans",
        "served",
        "specializations",
    )

    def __init__(
        self,
        context: RunContext,
        diagnostics: SessionDiagnostics,
        statistics: Statistics,
        overwritten: dict[str, bool],
    ) -> None:
        self.context = context
        self.served: set[str] = set()
        self.specializations: dict[Plan, Placement] = {}
        self.new_plans: list[NewPlan] = []
        self._overwritten = overwritten
        self._diagnostics = diagnostics
        self._statistics = statistics

    def execute(
        self, plan: Plan, inputs: Sequence[Any], targets: Targets = NO_TARGETS
    ) -> list[Any]:
        """The plan's outputs, which may be its very inputs, its constants or the `targets`."""
        values: list[Any] = [*inputs, *plan.initial[plan.input_count :]]
        for step, own_targets in zip(plan.steps, targets_by_step(plan, targets), strict=True):
            self.check_cancelled()
            action = step.action
            if isinstance(action, Compiled):
                results = self._call(action, plan, step, values, own_targets)
            elif isinstance(action, PerShape):
                inner_targets = own_targets.targets if own_targets else NO_TARGETS
                results = self._call_per_shape(action, plan, step, values, inner_targets)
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
        if isinstance(value, OnDevice):
            value = Resident(value)
        if not isinstance(value, Resident):
            return value
        if value.host is None:
            source, start = value.origin, perf_counter_ns()
            assert source is not None
            value.host = source.download()
            self._note_copy(start, name, source.provider.name, HOST, value.host)
        return value.host

    def deliver(self, outputs: list[Any], request: Request) -> list[Any]:
        """The results that the request asks for, in memory that the caller owns.

        Each is in its bound buffer, or else is no feed, constant or other result. Executables
        give new memory, so only what core has passed through needs a copy.
        """
        may_stay = request.may_stay
        buffers = {position: target.buffer for position, target in request.targets.items()}
        taken: set[int] = set()
        delivered = []
        for position, name in zip(request.positions, request.names, strict=True):
            result = outputs[position]
            if name not in may_stay:
                result = self.to_host(result, name)
            elif type(result) is Resident:
                result = result.origin or result.host
            if position in buffers and result is buffers[position]:
                delivered.append(result)
                continue
            if not taken:  # A decoder with every output bound never needs it.
                taken = {*map(id, request.inputs), *map(id, buffers.values())}
            identity = id(result)
            if identity in taken or (type(result) is np.ndarray and not result.flags.writeable):
                result = copy_value(result)
            taken.add(identity)
            delivered.append(result)
        return delivered

    def _call(
        self,
        compiled: Compiled,
        plan: Plan,
        step: Step,
        values: list[Any],
        targets: StepTargets | None,
    ) -> list[Any]:
        provider = compiled.provider
        provider.check_device()
        inputs = []
        usable = {provider}  # And other sessions' on this device, once they have been waited for.
        for slot, on_device in zip(step.inputs, compiled.device_inputs, strict=True):
            value = values[slot]
            if type(value) is OnDevice and on_device and value.provider in usable:
                value = value.tensor
            elif type(value) is OnDevice and on_device and value.location is provider.device_state:
                usable.add(value.provider)
                value = value.for_use_by(provider)
            else:
                if type(value) is OnDevice or (on_device and can_upload(value)):
                    value = values[slot] = Resident(value)
                if type(value) is Resident:
                    name = plan.slots[slot].name
                    value = (
                        self._to_device(value, provider, name)
                        if on_device
                        else self.to_host(value, name)
                    )
            inputs.append(value)
        if targets is None:
            return check_outputs(compiled, self._invoke(compiled, inputs))
        return self._invoke_into(compiled, inputs, targets)

    def _invoke_into(
        self, compiled: Compiled, inputs: list[Any], targets: StepTargets
    ) -> list[Any]:
        provider = compiled.provider
        buffers = targets.buffers.copy()
        foreign = [each for each in targets.owners if each.provider is not provider]
        for each in foreign:
            each.synchronize()
        for output, source in targets.shared:
            inputs[source] = buffers[output]
        self._overwritten.update(targets.overwritten)
        usual, self.context.output_buffers = self.context.output_buffers, buffers
        try:
            outputs = self._invoke(compiled, inputs)
        finally:
            self.context.output_buffers = usual
        if foreign:  # Their owners wait only for queues of their own.
            with provider.guard("waiting for the device"):
                memory_of(provider).synchronize()
        return check_outputs(compiled, outputs, targets.on_device)

    def _invoke(self, compiled: Compiled, inputs: list[Any]) -> Sequence[Any]:
        provider, context = compiled.provider, self.context
        start = perf_counter_ns()
        try:
            outputs = compiled.call(inputs, context)
        except Exception as error:
            reraise_interruption()
            raise provider.blame(f"running {compiled.name}", error)  # noqa: B904 - it sets the cause
        finally:
            self._statistics.counters[provider.name].nanoseconds += perf_counter_ns() - start
            if context.profiling:
                self._diagnostics.partition(context, start, compiled.info)
        self.served.add(provider.name)
        return outputs

    def _call_per_shape(
        self, action: PerShape, plan: Plan, step: Step, values: list[Any], targets: Targets
    ) -> list[Any]:
        inputs = _share(step, values)
        contents: dict[int, Array] = {}
        for position in action.constants:
            value = self.to_host(inputs[position], plan.slots[step.inputs[position]].name)
            if isinstance(value, np.ndarray):
                contents[position] = value
        shapes = tuple(type_and_shape(value) or type(value) for value in inputs)

        def specialize() -> Plan:
            self.new_plans.append(NewPlan(action.name, action.plans.is_full))
            declared = (plan.slots[slot].type for slot in step.inputs)
            types = dict(enumerate(map(_concrete_type, declared, inputs)))
            return action.specialize(types, {at: array.copy() for at, array in contents.items()})

        key = (shapes, *map(_fingerprint, contents.values()))
        with action.plans.use(key, specialize) as specialized:
            self.specializations[specialized] = specialized.placement
            rest = [position for position in range(len(inputs)) if position not in contents]
            renumbered: dict[int | None, int | None] = {old: new for new, old in enumerate(rest)}
            renumbered[None] = None
            targets = {
                output: target._replace(input=renumbered[target.input])
                for output, target in targets.items()
                if target.input in renumbered
            }
            return self.execute(specialized, [inputs[position] for position in rest], targets)

    def _to_device(self, value: Resident, provider: Provider, name: str) -> DeviceTensor:
        there = value.devices.get(provider.device_state)
        if there is None:
            array = self.to_host(value, name)
            start = perf_counter_ns()
            there = value.devices[provider.device_state] = OnDevice.upload(provider, array)
            self._note_copy(start, name, HOST, provider.name, array)
        return there.for_use_by(provider)

    def _note_copy(self, start: int, name: str, source: str, target: str, array: Array) -> None:
        if self.context.profiling:
            self._diagnostics.copy(self.context, start, name, source, target, array.nbytes)


def _share(step: Step, values: list[Any]) -> list[Any]:
    """The inputs of a step that runs plans of its own, wrapped to keep any copies of them."""
    for slot in step.inputs:
        if isinstance(values[slot], OnDevice) or can_upload(values[slot]):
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
