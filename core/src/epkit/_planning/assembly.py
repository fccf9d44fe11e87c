"""From a partitioning and its executables to a plan, which holds nothing of the graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from epkit._planning.compilation import Compiled
from epkit._planning.partitioning import AssignedPartition, ControlFlow, Partitioning
from epkit._planning.plan import Body, Control, PerShape, Plan, Slot, Step
from epkit.sdk import Array, Value


def assemble(
    partitioning: Partitioning, actions: Mapping[AssignedPartition, Compiled | PerShape]
) -> Plan:
    graph = partitioning.graph
    given = (*graph.inputs, *graph.captures)
    values: list[Value | None] = list(given)
    numbers: dict[Value | None, int] = {value: slot for slot, value in enumerate(given)}

    def read(wanted: Iterable[Value | None]) -> tuple[int, ...]:
        """Constants and left-out inputs get their slots when they are first read."""
        return tuple(numbers[value] if value in numbers else add(value) for value in wanted)

    def add(value: Value | None) -> int:
        numbers[value] = len(values)
        values.append(value)
        return numbers[value]

    def write(results: Iterable[Value | None]) -> tuple[int, ...]:
        return tuple(add(value or Value("")) for value in results)

    wired: list[tuple[Compiled | PerShape | Control, tuple[int, ...], tuple[int, ...]]] = []
    for part in partitioning.parts:
        if isinstance(part, AssignedPartition):
            wired.append(
                (actions[part], read(part.partition.inputs), write(part.partition.outputs))
            )
        else:
            assert isinstance(part, ControlFlow)
            inputs = read((*part.node.inputs, *part.node.captures))
            wired.append((_control(part, actions), inputs, write(part.node.outputs)))
    outputs = read(graph.outputs)

    needed = set(outputs)
    steps: list[Step] = []
    for action, reads, writes in reversed(wired):
        last_uses = {*reads, *writes} - needed
        needed |= last_uses
        steps.append(Step(action, reads, writes, tuple(sorted(last_uses))))

    return Plan(
        slots=tuple(Slot(value.name, value.type) if value else Slot("", None) for value in values),
        input_count=len(given),
        initial=tuple(map(_initial, values)),
        steps=tuple(reversed(steps)),
        outputs=outputs,
    )


def _initial(value: Value | None) -> Array | None:
    """A constant is contiguous and aligned, and read-only so that a run returns only copies."""
    if value is None or (array := value.constant) is None:
        return None
    return Value.of(value.name, np.require(array, requirements=("C", "A"))).constant


def _control(
    driven: ControlFlow, actions: Mapping[AssignedPartition, Compiled | PerShape]
) -> Control:
    node = driven.node
    positions = {value: len(node.inputs) + index for index, value in enumerate(node.captures)}
    bodies = {
        name: Body(
            assemble(body, actions), tuple(positions[value] for value in body.graph.captures)
        )
        for name, body in driven.bodies.items()
    }
    attributes = {name: each for name, each in node.attributes.items() if name not in bodies}
    return Control(node.name, node.op, node.version, len(node.inputs), attributes, bodies)
