"""A plan as JSON values and sections of a container, and back. Neither way needs onnx."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from epkit._artifacts.container import Container, Damaged, Writer, expecting_damage
from epkit._artifacts.partition_cache import load_executable
from epkit._events import PartitionInfo, SessionDiagnostics
from epkit._planning.buckets import Buckets, checked_buckets
from epkit._planning.compilation import Compiled, Loaded
from epkit._planning.interface import Constraints, Input, Interface, ModelMetadata, NodeRule
from epkit._planning.placement import Placement
from epkit._planning.plan import Body, Control, PerShape, Plan, Slot, Step
from epkit._plugins.provider import Provider
from epkit.errors import InvalidOption, ProviderError
from epkit.sdk import (
    Array,
    DataType,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
)

_CONTROL_OPS = ("If", "Loop", "Scan")


def has_bytes(action: Compiled | PerShape) -> bool:
    return isinstance(action, Compiled) and (
        action.read_again is not None or action.provider.offers_bytes(action.executable)
    )


def _bytes_of(compiled: Compiled) -> list[memoryview]:
    if compiled.read_again is not None:
        return [compiled.read_again()]
    return compiled.provider.serialize(compiled.executable) or []


def add_executables(
    plan: Plan, writer: Writer, *, needs_digest: bool = False
) -> dict[Compiled, int]:
    """Write each executable that offers bytes, and give its section."""
    return {
        action: writer.add(_bytes_of(action))
        for action in plan.partitions()
        if isinstance(action, Compiled)
        and has_bytes(action)
        and (action.digest or not needs_digest)
    }


def encode_type(declared: ValueType | None) -> list[Any] | None:
    match declared:
        case TensorType(dtype, shape):
            return ["tensor", dtype, shape]
        case SequenceType(element):
            return ["sequence", encode_type(element)]
        case OptionalType(element):
            return ["optional", encode_type(element)]
        case MapType(key, value):
            return ["map", key, encode_type(value)]
    return None


def decode_type(stored: Any) -> ValueType | None:
    match stored:
        case None:
            return None
        case ["tensor", int(dtype), None]:
            return TensorType(DataType(dtype))
        case ["tensor", int(dtype), [*shape]] if all(
            isinstance(d, int | str | None) for d in shape
        ):
            return TensorType(DataType(dtype), tuple(shape))
        case ["sequence", element]:
            return SequenceType(decode_type(element))
        case ["optional", element]:
            return OptionalType(decode_type(element))
        case ["map", int(key), value]:
            return MapType(DataType(key), decode_type(value))
    raise ValueError("not a type")


def encode_slots(slots: Sequence[Slot]) -> list[Any]:
    return [[slot.name, encode_type(slot.type)] for slot in slots]


def decode_slots(stored: Any) -> list[Slot]:
    return [Slot(str(name), decode_type(declared)) for name, declared in stored]


def encode_interface(interface: Interface) -> dict[str, Any]:
    return {
        "inputs": [
            [each.name, encode_type(each.type), each.has_default] for each in interface.inputs
        ],
        "outputs": encode_slots(interface.outputs),
        "metadata": asdict(interface.metadata),
    }


def decode_interface(stored: Any) -> Interface:
    inputs = [
        Input(str(name), decode_type(declared), bool(has_default))
        for name, declared, has_default in stored["inputs"]
    ]
    return Interface(inputs, decode_slots(stored["outputs"]), ModelMetadata(**stored["metadata"]))


def encode_constraints(constraints: Constraints) -> dict[str, Any]:
    return {
        "dimensions": dict(constraints.dimensions),
        "shapes": dict(constraints.shapes),
        "denotations": dict(constraints.denotations),
        "rules": [
            [rule.provider, rule.pins, sorted(rule.names), sorted(rule.ops)]
            for rule in constraints.rules
        ],
        "buckets": list(map(asdict, constraints.buckets.values())),
    }


def decode_constraints(stored: Any) -> Constraints:
    return Constraints(
        {name: int(size) for name, size in stored["dimensions"].items()},
        {name: tuple(map(int, shape)) for name, shape in stored["shapes"].items()},
        {name: int(size) for name, size in stored.get("denotations", {}).items()},
        tuple(
            NodeRule(
                str(provider), bool(pins), frozenset(map(str, names)), frozenset(map(str, ops))
            )
            for provider, pins, names, ops in stored.get("rules", ())
        ),
        {each.dimension: each for each in map(_decode_buckets, stored.get("buckets", ()))},
    )


def _decode_buckets(stored: Any) -> Buckets:
    try:
        found = checked_buckets(*(stored[key] for key in ("dimension", "sizes", "fill", "trim")))
    except InvalidOption as error:
        raise Damaged(f"is damaged: {error.cause}") from None
    return replace(found, is_optional=True)  # A session may have fixed the dimension.


def encode_plan(plan: Plan, sections: Mapping[Compiled, int], writer: Writer) -> dict[str, Any]:
    """`sections` must have every partition of the plan."""
    return {**_encode_steps(plan, sections, writer), "placement": plan.placement.to_dict()}


def _encode_steps(plan: Plan, sections: Mapping[Compiled, int], writer: Writer) -> dict[str, Any]:
    def action(given: Compiled | PerShape | Control) -> dict[str, Any]:
        if isinstance(given, Control):
            bodies = {
                name: [_encode_steps(body.plan, sections, writer), body.captures]
                for name, body in given.bodies.items()
            }
            return {
                "name": given.name,
                "op": given.op,
                "version": given.version,
                "input_count": given.input_count,
                "attributes": dict(given.attributes),
                "bodies": bodies,
            }
        assert isinstance(given, Compiled)
        return {
            "name": given.name,
            "provider": given.provider.name,
            "section": sections[given],
            "ops": given.info.ops,
            "origins": given.info.origins,
        }

    def constant(array: Array) -> list[Any]:
        dtype, flat = DataType.of(array.dtype), array.reshape(-1)
        if dtype is DataType.STRING:
            return [dtype, array.shape, flat.tolist()]
        return [dtype, array.shape, writer.add([flat.view(np.uint8)])]

    return {
        "slots": encode_slots(plan.slots),
        "input_count": plan.input_count,
        "initial": [None if array is None else constant(array) for array in plan.initial],
        "steps": [[action(s.action), s.inputs, s.outputs, s.releases] for s in plan.steps],
        "outputs": plan.outputs,
    }


class PlanReader:
    """Restores one plan."""

    def __init__(
        self,
        container: Container,
        providers: Mapping[str, Provider],
        diagnostics: SessionDiagnostics,
    ) -> None:
        self._container = container
        self._providers = providers
        self._diagnostics = diagnostics
        self._cleanup = contextlib.ExitStack()

    def read(self, stored: Any) -> Plan:
        """Raises `Damaged`, `Stale` or a `DeviceError`, and then leaves nothing open."""
        with self._cleanup, expecting_damage():
            placement = Placement.from_dict(stored["placement"])
            hash(placement)  # Raises if a list or a dict stands where text should.
            plan = replace(self._plan(stored), placement=placement)
            self._cleanup.pop_all()
            return plan

    def _plan(self, stored: Any) -> Plan:
        slots = tuple(decode_slots(stored["slots"]))
        initial = tuple(each and self._constant(*each) for each in stored["initial"])
        input_count = int(stored["input_count"])
        if len(initial) != len(slots) or not 0 <= input_count <= len(slots):
            raise Damaged("is damaged: the slots of its plan do not add up")
        steps = []
        for action, *wiring in stored["steps"]:
            inputs, outputs, releases = (_positions(each, len(slots)) for each in wiring)
            restored = (
                self._control(action, len(inputs))
                if "bodies" in action
                else self._compiled(action, len(inputs), [slots[slot] for slot in outputs])
            )
            steps.append(Step(restored, inputs, outputs, releases))
        outputs = _positions(stored["outputs"], len(slots))
        return Plan(slots, input_count, initial, tuple(steps), outputs)

    def _constant(self, code: int, shape: list[int], where: Any) -> Array:
        if code == DataType.STRING:
            array = np.array(where, object)
        else:  # A copy, since a run may give a view of it to the user.
            array = np.frombuffer(self._container.section(where), DataType(code).numpy).copy()
        array.flags.writeable = False
        return array.reshape(shape)

    def _control(self, stored: Any, reads: int) -> Control:
        if stored["op"] not in _CONTROL_OPS:
            raise ValueError("not a control-flow operator")
        attributes = {
            name: tuple(each) if isinstance(each, list) else each
            for name, each in stored["attributes"].items()
        }
        bodies = {
            name: Body(self._plan(plan), _positions(captures, reads))
            for name, (plan, captures) in stored["bodies"].items()
        }
        version, input_count = int(stored["version"]), int(stored["input_count"])
        return Control(str(stored["name"]), stored["op"], version, input_count, attributes, bodies)

    def _compiled(self, stored: Any, reads: int, writes: list[Slot]) -> Compiled:
        name, section = str(stored["name"]), stored["section"]
        provider = self._providers[stored["provider"]]
        info = PartitionInfo(name, provider.name, dict(stored["ops"]), dict(stored["origins"]))
        with self._diagnostics.phase("load", provider=provider.name, partition=name):
            executable = load_executable(provider, self._container, section)
        self._cleanup.callback(provider.close_quietly, executable)
        loaded = Loaded(executable, require_intact=self._container.watch(section))
        try:
            outputs = [(slot.name, slot.type) for slot in writes]
            return Compiled(name, provider, loaded, info, reads, outputs)
        except ProviderError as error:
            # The executable passed the same checks when it was compiled, so the plan has changed.
            raise Damaged(f"is damaged: its plan does not fit {name}: {error.cause}") from error


def _positions(stored: Any, count: int) -> tuple[int, ...]:
    if not all(type(position) is int and 0 <= position < count for position in stored):
        raise ValueError("a position is out of range")
    return tuple(stored)
