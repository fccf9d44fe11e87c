"""Which step writes each value of a routine, and which steps read it."""

from __future__ import annotations

from typing import Any

from epkit.sdk import Value
from epkit_cpu._kernel import Binary, Kernel
from epkit_cpu._steps import K, Routine, Step


class Dataflow:
    """A snapshot: it does not follow later changes to the steps' inputs and outputs."""

    def __init__(self, routine: Routine) -> None:
        self._outputs = set(routine.outputs)
        self._producers: dict[Value | None, Step[Any]] = {
            value: step for step in routine.steps for value in step.outputs if value
        }
        self._readers: dict[Value | None, list[Step[Any]]] = {}
        for step in routine.steps:
            for value in step.kernel.inputs:
                self._readers.setdefault(value, []).append(step)

    def producer(self, value: Value | None, kind: type[K]) -> Step[K] | None:
        """The step that writes `value`, if its kernel is of this kind."""
        step = self._producers.get(value)
        return step if step and isinstance(step.kernel, kind) else None

    def sole_reader(self, value: Value | None, kind: type[K]) -> Step[K] | None:
        """The step that reads `value`, if its kernel is of this kind and that is the only use.

        A second read by the same step is another use, and so is being an output of the routine.
        """
        readers = self._readers.get(value, [])
        if value is None or value in self._outputs or len(readers) != 1:
            return None
        return readers[0] if isinstance(readers[0].kernel, kind) else None


def absorb(step: Step[Kernel], follower: Step[Kernel]) -> None:
    """Replace `follower` with `step`, whose kernel has been changed to do the work of both.

    The fused step takes the follower's place, because all its inputs exist by then. The original
    step is left without readers, and `drop_unused` removes it.
    """
    follower.kernel = step.kernel
    follower.nodes = tuple(dict.fromkeys(step.nodes + follower.nodes))


def other_operand(kernel: Binary, value: Value | None) -> Value:
    return kernel.b if kernel.a is value else kernel.a
