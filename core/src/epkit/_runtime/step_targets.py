"""Which of a plan's bound buffers each of its steps may write into."""

from __future__ import annotations

from collections.abc import Sequence

from epkit._planning.compilation import Compiled
from epkit._planning.plan import Plan, Step
from epkit._runtime.bound_outputs import RecurringTargets, Target, Targets
from epkit._runtime.memory import OnDevice, one_of_each_provider


class StepTargets:
    """A step's share of a plan's targets, by positions among its own outputs and inputs.

    Attributes:
        buffers: By output, as an executable gets them.
        on_device: Those that are not on the host. `owners` has one of each provider's.
        shared: Each output that is written over an input, with that input.
        overwritten: The names of those inputs, and whether a run can be redone on what is left.
    """

    def __init__(self, plan: Plan, step: Step, targets: Targets) -> None:
        self.targets = targets
        bound = {output: target.buffer for output, target in targets.items()}
        self.on_device = {at: each for at, each in bound.items() if type(each) is OnDevice}
        self.owners = one_of_each_provider(bound.values())
        self.buffers = {**bound, **{at: each.tensor for at, each in self.on_device.items()}}
        self.shared = [(at, each.input) for at, each in targets.items() if each.input is not None]
        append_only = step.action.append_only_outputs if isinstance(step.action, Compiled) else ()
        self.overwritten = {
            plan.slots[step.inputs[source]].name: (
                output in append_only and not targets[output].is_read_elsewhere
            )
            for output, source in self.shared
        }


def targets_by_step(plan: Plan, targets: Targets) -> Sequence[StepTargets | None]:
    """For each of the plan's steps, its share, or `None` if it has none."""
    if not targets:
        return [None] * len(plan.steps)
    known = targets.by_plan if isinstance(targets, RecurringTargets) else {}
    shares: Sequence[StepTargets | None] | None = known.get(plan)
    if shares is None:
        by_slot = {plan.outputs[position]: target for position, target in targets.items()}
        shares = known[plan] = [_share_of(plan, step, by_slot) for step in plan.steps]
    return shares


def _share_of(plan: Plan, step: Step, by_slot: Targets) -> StepTargets | None:
    own = {}
    for output, slot in enumerate(step.outputs):
        target = by_slot.get(slot)
        if target is not None and target.input is not None:
            readers = plan.readers.get(target.input, [])
            if not _is_last_use(step, readers):
                continue
            is_read_elsewhere = target.is_read_elsewhere or len(readers) > 1
            target = Target(target.buffer, step.inputs.index(target.input), is_read_elsewhere)
        if target is not None and _accepts(step, output, target):
            own[output] = target
    return StepTargets(plan, step, own) if own else None


def _is_last_use(step: Step, readers: list[Step]) -> bool:
    """An executable gives new memory, but any other step may hand its input on to later ones."""
    return (
        bool(readers)
        and readers[-1] is step
        and all(each is not step and isinstance(each.action, Compiled) for each in readers[:-1])
    )


def _accepts(step: Step, output: int, target: Target) -> bool:
    compiled = step.action
    if not isinstance(compiled, Compiled):  # It has a plan of its own, whose steps decide.
        return True
    on_device = compiled.device_outputs[output]
    buffer_location = target.buffer.location if isinstance(target.buffer, OnDevice) else None
    if buffer_location is not (compiled.provider.device_state if on_device else None):
        return False
    if target.input is None:
        return output in compiled.direct_outputs
    return (
        compiled.in_place_outputs.get(output) == target.input
        and compiled.device_inputs[target.input] == on_device
    )
