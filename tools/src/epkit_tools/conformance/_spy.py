"""A proxy that passes core's calls on to the tested provider, and checks the results.

Core hides many of a provider's faults, by falling back or by logging them. The proxy sees them
first. The rules about a call's inputs and outputs are core's, under `check_providers`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pluggy

from epkit import sdk
from epkit.sdk import hookimpl, hookspecs
from epkit_tools.conformance._results import NotPassed, Outcome

_DECLARATIONS = ("direct_outputs", "in_place_outputs", "append_only_outputs")


@dataclass
class Observations:
    """What the provider did in one session, and how its executables are to be treated.

    Attributes:
        checked: Have core apply the rules about inputs and outputs to each call.
        reload: Put each executable through `serialize` and `epkit_load` before it is used.
        cached: Let the session use the compile cache. The provider must have `epkit_load`.
        around_call: Makes each call, given the executable, its partition, inputs and context.
        refusals: The reasons in its last answer about each graph. Core asks again once it has put
            nodes' decompositions in their place, so the refusals of those nodes are gone.
        declared: Which of the members about output buffers the executables have.
    """

    checked: bool = True
    reload: bool = False
    cached: bool = False
    around_call: Callable[..., Sequence[Any]] | None = None

    state: object = None
    memory: sdk.DeviceMemory | None = None
    refusals: dict[str, list[str]] = field(default_factory=dict)
    vetoes: list[str] = field(default_factory=list)
    claimed: set[sdk.Node] = field(default_factory=set)
    decomposed: set[sdk.Node] = field(default_factory=set)
    compiled: list[sdk.Node] = field(default_factory=list)
    precisions: set[sdk.Precision] = field(default_factory=set)
    declared: set[str] = field(default_factory=set)
    serializable: int = 0
    saved: int = 0
    reloaded: int = 0
    calls: int = 0
    faults: list[NotPassed] = field(default_factory=list)

    def fault(self, outcome: Outcome, detail: str) -> None:
        self.faults.append(NotPassed(outcome, detail))


class Spy:
    """Has the tested provider's hooks, all but `epkit_load`, so that no case comes from a cache."""

    def __init__(self, plugin: object, description: sdk.Description) -> None:
        self.seen = Observations()
        self._description = description
        self._manager = pluggy.PluginManager("epkit")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(plugin)
        for hook in vars(hookspecs):
            if hook.startswith("epkit_") and hook != "epkit_load" and not hasattr(self, hook):
                for implementation in getattr(self._manager.hook, hook).get_hookimpls():
                    setattr(self, hook, implementation.function)

    def has(self, hook: str) -> bool:
        return bool(getattr(self._manager.hook, hook).get_hookimpls())

    def call(self, hook: str, **arguments: object) -> Any:
        answers = getattr(self._manager.hook, hook)(**arguments)
        return answers[0] if answers else None

    @hookimpl
    def epkit_memory(self, options: Any, device: Any, state: Any) -> Any:
        self.seen.memory = self.call("epkit_memory", options=options, device=device, state=state)
        return self.seen.memory

    @hookimpl
    def epkit_capability(
        self,
        graph: sdk.Graph,
        nodes: Sequence[sdk.Node],
        options: Any,
        device: Any,
        settings: Any,
        state: Any,
    ) -> list[sdk.Claim | sdk.Refusal]:
        self.seen.state = state
        question = {"graph": graph, "nodes": nodes, "options": options, "device": device}
        question["settings"] = settings
        try:
            answers = list(self.call("epkit_capability", **question, state=state) or ())
            repeated = list(self.call("epkit_capability", **question, state=state) or ())
        except sdk.InvalidModel:
            raise
        except Exception as error:
            self.seen.fault(Outcome.CRASHED, f"epkit_capability raised {describe(error)}")
            raise
        if _claimed(answers) != _claimed(repeated):
            self.seen.fault(Outcome.WRONG, "asked twice, it claimed different nodes")
        self.seen.claimed |= _claimed(answers)
        refusals = (answer for answer in answers if isinstance(answer, sdk.Refusal))
        self.seen.refusals[graph.name] = [f"{each.node.op}: {each.reason}" for each in refusals]
        return answers

    @hookimpl
    def epkit_decompose(self, node: sdk.Node, options: Any, device: sdk.Device) -> Any:
        body = self.call("epkit_decompose", node=node, options=options, device=device)
        if body is not None:
            self.seen.decomposed.add(node)
        return body

    @hookimpl
    def epkit_veto(
        self, partition: sdk.Partition, options: Any, device: sdk.Device, settings: Any, state: Any
    ) -> Any:
        session = {"options": options, "device": device, "settings": settings, "state": state}
        reason = self.call("epkit_veto", partition=partition, **session)
        if reason is not None:
            self.seen.vetoes.append(f"it vetoed a partition: {reason}")
        return reason

    @hookimpl
    def epkit_compile(
        self, partition: sdk.Partition, options: Any, device: sdk.Device, settings: Any, state: Any
    ) -> sdk.Executable:
        session = {"options": options, "device": device, "settings": settings, "state": state}
        try:
            executable = self.call("epkit_compile", partition=partition, **session)
        except Exception as error:
            self.seen.fault(Outcome.COMPILE_FAILED, describe(error))
            raise
        self.seen.compiled += partition.nodes
        usual = device.precision or self._description.precision
        self.seen.precisions |= {claim.precision or usual for claim in partition.claims}
        if not hasattr(executable, "serialize"):
            return _Watched(executable, partition, self.seen)
        self.seen.serializable += 1
        if self.seen.reload:
            executable = self._reloaded(executable, session)
        return (_Storable if self.seen.cached else _Watched)(executable, partition, self.seen)

    def _reloaded(self, executable: Any, session: dict[str, Any]) -> Any:
        try:
            data = _aligned(executable.serialize())
            getattr(executable, "close", lambda: None)()
            if not self.has("epkit_load"):
                raise sdk.CompileError("the executable has serialize(), but there is no epkit_load")
            self.seen.reloaded += 1
            return self.call("epkit_load", data=data, **session)
        except Exception as error:
            self.seen.fault(Outcome.WRONG, f"saving and loading raised {describe(error)}")
            raise


class CachingSpy(Spy):
    """Has `epkit_load` too, so that core keeps executables in the compile cache."""

    @hookimpl
    def epkit_load(
        self, data: memoryview, options: Any, device: sdk.Device, settings: Any, state: Any
    ) -> sdk.Executable:
        session = {"options": options, "device": device, "settings": settings, "state": state}
        try:
            executable = self.call("epkit_load", data=data, **session)
        except Exception as error:
            self.seen.fault(Outcome.WRONG, f"loading raised {describe(error)}")
            raise
        self.seen.reloaded += 1
        return _Watched(executable, None, self.seen)


class _Watched:
    def __init__(
        self, executable: Any, partition: sdk.Partition | None, seen: Observations
    ) -> None:
        self.host_inputs = getattr(executable, "host_inputs", ())
        self.host_outputs = getattr(executable, "host_outputs", ())
        for member in _DECLARATIONS:
            if positions := getattr(executable, member, None):
                setattr(self, member, positions)
                seen.declared.add(member)
        self._executable = executable
        self._partition = partition
        self._seen = seen
        self._last_outputs: list[sdk.Array] = []

    def __call__(self, inputs: Sequence[Any], context: sdk.RunContext, /) -> Any:
        self._seen.calls += 1
        outputs = self._call(inputs, context)
        self._last_outputs = _numeric_arrays(outputs)
        return outputs

    def close(self) -> None:
        before = [output.tobytes() for output in self._last_outputs]
        try:
            getattr(self._executable, "close", lambda: None)()
        except Exception as error:
            self._seen.fault(Outcome.CRASHED, f"close() raised {describe(error)}")
        if before != [output.tobytes() for output in self._last_outputs]:
            self._seen.fault(Outcome.WRONG, "close() changed an output that the caller owns")

    def _call(self, inputs: Sequence[Any], context: sdk.RunContext) -> Any:
        try:
            if self._seen.around_call:
                return self._seen.around_call(self._executable, self._partition, inputs, context)
            return self._executable(inputs, context)
        except sdk.OutOfRange as error:
            self._seen.fault(Outcome.DECLINED, f"out of its range: {error.cause}")
            raise
        except Exception as error:
            self._seen.fault(Outcome.CRASHED, f"the run raised {describe(error)}")
            raise


class _Storable(_Watched):
    def serialize(self) -> Any:
        self._seen.saved += 1
        try:
            return self._executable.serialize()
        except Exception as error:
            self._seen.fault(Outcome.WRONG, f"saving raised {describe(error)}")
            raise


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _claimed(answers: Sequence[object]) -> set[sdk.Node]:
    return {node for answer in answers if isinstance(answer, sdk.Claim) for node in answer.nodes}


def _numeric_arrays(outputs: object) -> list[sdk.Array]:
    given = outputs if isinstance(outputs, list | tuple) else ()
    return [each for each in given if isinstance(each, np.ndarray) and not each.dtype.hasobject]


def _aligned(serialized: Any) -> memoryview:
    """The bytes with the alignment that core gives them for `epkit_load`."""
    data = b"".join(serialized) if isinstance(serialized, list | tuple) else bytes(serialized)
    storage = np.empty(len(data) + 64, np.uint8)
    start = -storage.ctypes.data % 64
    storage[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return storage.data[start : start + len(data)].toreadonly()
