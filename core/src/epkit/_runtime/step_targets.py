"""Which of a plan's bound buffers one of its steps may write into."""

from __future__ import annotations

from epkit._planning.compilation import Compiled
from epkit._planning.plan import Plan, Step
from epkit._runtime.bound_outputs import Target, Targets
from epkit._runtime.memory import OnDevice


def targets_of_step(plan: Plan, step: Step, targets: Targets) -> Targets:
    """The step's share of the plan's targets, by positions among its own outputs and inputs."""
    by_slot = {plan.outputs[position]: target for position, target in targets.items()}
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
    return own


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
