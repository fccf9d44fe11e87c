"""A plan: steps over numbered slots. Running one needs neither the graph nor onnx."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import field
from typing import Any

from epkit._lease import Lease
from epkit._planning.compilation import Compiled
from epkit._planning.placement import Placement
from epkit.sdk import Array, ValueType
from epkit_graph.support.concurrency import Lock, cached_property
from epkit_graph.support.frozen import frozen


@frozen(slots=True)
class Slot:
    """Where a run keeps one value."""

    name: str
    type: ValueType | None


@frozen(slots=True)
class Step:
    """One action, and the slots that it reads and writes.

    Attributes:
        releases: The slots that nothing reads afterwards.
    """

    action: Compiled | PerShape | Control
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    releases: tuple[int, ...]


@frozen(eq=False)
class Plan:
    """How to compute one graph.

    Attributes:
        input_count: The inputs, and for a body its captures, fill the first slots.
        initial: What each slot starts with: `None`, or a constant that no partition holds. A slot
            that stays `None` stands for an input that was left out.
        placement: Empty for a body, whose nodes are in the placement of the plan around it.
    """

    slots: tuple[Slot, ...]
    input_count: int
    initial: tuple[Array | None, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    placement: Placement = field(default_factory=Placement)

    @cached_property
    def readers(self) -> Mapping[int, list[Step]]:
        """For each input that is not also an output, the steps that read it, once for each use."""
        readers: dict[int, list[Step]] = {
            slot: [] for slot in range(self.input_count) if slot not in self.outputs
        }
        for step in self.steps:
            for slot in step.inputs:
                if slot in readers:
                    readers[slot].append(step)
        return readers

    def partitions(self) -> Iterator[Compiled | PerShape]:
        """Every partition, those in the bodies of control flow too."""
        for step in self.steps:
            if isinstance(step.action, Control):
                for body in step.action.bodies.values():
                    yield from body.plan.partitions()
            else:
                yield step.action

    def close(self) -> None:
        for step in self.steps:
            step.action.close()


@frozen(slots=True)
class Body:
    """The plan of a body. `captures` are positions among the inputs of the step."""

    plan: Plan
    captures: tuple[int, ...]


@frozen(slots=True)
class Control:
    """An If, Loop or Scan. Its step reads `input_count` inputs and then the captures."""

    name: str
    op: str
    version: int
    input_count: int
    attributes: Mapping[str, Any]
    bodies: Mapping[str, Body]

    def close(self) -> None:
        for body in self.bodies.values():
            body.plan.close()


@frozen(slots=True)
class PerShape:
    """A partition that is planned anew for each set of input shapes and compile-time values.

    Attributes:
        constants: The positions of the inputs whose contents the plans are made for. The plans
            take only the other inputs.
        specialize: Makes a plan, given by position the types of the tensors and those contents.
    """

    name: str
    constants: tuple[int, ...]
    specialize: Callable[[Mapping[int, ValueType], Mapping[int, Array]], Plan]
    plans: RecentPlans

    def close(self) -> None:
        self.plans.close()


class _Entry:
    def __init__(self, plan: Plan, last_use: int) -> None:
        self.plan = plan
        self.lease = Lease(plan.close)
        self.last_use = last_use


class RecentPlans:
    """Plans made on demand. The least recently used is closed when its last run has ended."""

    def __init__(self, capacity: int, lock: Lock) -> None:
        self._capacity = capacity
        self._lock = lock
        self._entries: dict[Hashable, _Entry] = {}
        self._clock = itertools.count()

    @property
    def is_full(self) -> bool:
        return len(self._entries) >= self._capacity

    @contextmanager
    def use(self, key: Hashable, make: Callable[[], Plan]) -> Iterator[Plan]:
        """Borrow a plan. One that exists is found without waiting for others being made."""
        with ExitStack() as held:
            entry = self._entries.get(key)
            if entry is None or not held.enter_context(entry.lease):
                with self._lock:  # Entries are retired only under the lock.
                    entry = self._entries.get(key) or self._add(key, make())
                    held.enter_context(entry.lease)
            entry.last_use = next(self._clock)
            yield entry.plan

    def close(self) -> None:
        entries, self._entries = self._entries, {}
        for entry in entries.values():
            entry.lease.retire()

    def _add(self, key: Hashable, plan: Plan) -> _Entry:
        entries = self._entries
        if self.is_full:
            oldest = min(entries, key=lambda each: entries[each].last_use)
            entries.pop(oldest).lease.retire()
        entries[key] = _Entry(plan, next(self._clock))
        return entries[key]
