"""Who writes and who reads each value of a routine."""

from __future__ import annotations

from epkit.sdk import Value
from epkit_cpu._steps import Routine, Step


class Dataflow:
    """A snapshot: it does not follow later changes to the steps' inputs and outputs."""

    def __init__(self, routine: Routine) -> None:
        self._outputs = set(routine.outputs)
        self._producers = {value: step for step in routine.steps for value in step.outputs if value}
        self._readers: dict[Value | None, list[Step]] = {}
        for step in routine.steps:
            for value in step.inputs:
                self._readers.setdefault(value, []).append(step)

    def producer(self, value: Value | None, *kernels: str) -> Step | None:
        """The step that writes `value`, if it is one of `kernels` or none are named."""
        step = self._producers.get(value) if value else None
        return step if step and (not kernels or step.kernel in kernels) else None

    def readers(self, value: Value) -> list[Step]:
        """The steps that read `value`, once per input."""
        return self._readers.get(value, [])

    def sole_reader(self, value: Value | None, *kernels: str) -> Step | None:
        """The step that reads `value`, once, provided that nothing else can observe it."""
        if value is None or value in self._outputs or len(readers := self.readers(value)) != 1:
            return None
        return readers[0] if not kernels or readers[0].kernel in kernels else None


def absorb(step: Step, follower: Step) -> None:
    """Give `follower` the job of both steps, as `step` now describes it.

    The fused step stands in the follower's place, where all its inputs exist. `step` is left
    without readers, and goes with the other unused steps.
    """
    follower.kernel = step.kernel
    follower.inputs = list(step.inputs)
    follower.attributes = dict(step.attributes)
    follower.nodes = tuple(dict.fromkeys(step.nodes + follower.nodes))
