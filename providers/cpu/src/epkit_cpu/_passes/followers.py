"""The walk that lets a product take over the steps after it, one at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from epkit.sdk import DataType, Value
from epkit_cpu._passes.dataflow import Dataflow, absorb
from epkit_cpu._steps import Routine, Step


class Result(NamedTuple):
    """What is certain about a step's result. Its channels are along the last axis."""

    channels: int
    least_rank: int

    def fits(self, value: Value | None, *lengths: int) -> bool:
        """Whether `value` is float, adds no axis, and has one of `lengths` along the channels."""
        if value is None or value.dtype is not DataType.FLOAT or value.shape is None:
            return False
        *leading, last = value.shape or (1,)
        return len(leading) < self.least_rank and set(leading) <= {1} and last in lengths


def absorb_followers(
    routine: Routine,
    result_of: Callable[[Step], Result | None],
    take: Callable[[Dataflow, Step, Step, Result], Step | None],
) -> None:
    """Fuse each step that has a `result_of` with the only step that reads it.

    `take` gets a copy of the step and its follower. It changes the copy to do the follower's work
    too and gives the last step taken, or gives `None` to leave both as they were.
    """
    flow = Dataflow(routine)
    for step in routine.steps:
        result = None if "activation" in step.attributes else result_of(step)
        follower = flow.sole_reader(step.outputs[0]) if result else None
        if result is None or follower is None:
            continue
        fused = dataclasses.replace(step, inputs=step.inputs[:], attributes=dict(step.attributes))
        # The last follower becomes the fused step, and so gets its own turn later in this loop.
        if last := take(flow, fused, follower, result):
            absorb(fused, last)


def take_activation(step: Step, activate: Step) -> Step:
    step.attributes |= {k: v for k, v in activate.attributes.items() if "activation" in k}
    return activate
