"""The loop that fuses a product with the steps that follow it, one at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from epkit.sdk import DataType, Value
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Activated
from epkit_cpu._passes.dataflow import Dataflow, absorb
from epkit_cpu._steps import Routine, Step

_Product = TypeVar("_Product", bound=Activated)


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
    products: tuple[type[Activated], ...],
    result_of: Callable[[Step[_Product]], Result | None],
    take: Callable[[Dataflow, Step[_Product], Step[Kernel], Result], Step[Kernel] | None],
) -> None:
    """Fuse each step whose kernel is one of `products` with the only step that reads its result.

    Args:
        result_of: Describes a step's result, or returns `None` if the step can absorb nothing.
        take: Gets a copy of the step, and its follower. It changes the copy to do the follower's
            work too, and returns the last step that it absorbed, or `None` to fuse nothing.
    """
    flow = Dataflow(routine)
    steps: list[Step[Any]] = routine.steps
    for step in steps:
        # The activation comes last, so a step that has one can absorb no more.
        if not isinstance(step.kernel, products) or step.kernel.activation != "None":
            continue
        result = result_of(step)
        follower = flow.sole_reader(step.output, Kernel)
        if result is None or follower is None:
            continue
        fused: Step[Any] = Step(step.kernel.copy(), step.outputs, step.nodes)
        # The last follower becomes the fused step, and so gets its own turn later in this loop.
        if last := take(flow, fused, follower, result):
            absorb(fused, last)


def take_activation(product: Activated, activate: Activated) -> None:
    product.activation = activate.activation
    product.activation_alpha = activate.activation_alpha
    product.activation_beta = activate.activation_beta
