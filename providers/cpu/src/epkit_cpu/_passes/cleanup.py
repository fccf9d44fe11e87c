"""Removing steps that do nothing, or whose results nobody needs."""

from __future__ import annotations

from epkit.sdk import Value
from epkit_cpu._steps import Routine, Step


def drop_copies(routine: Routine) -> None:
    """Let readers skip steps whose output is their input."""
    originals: dict[Value | None, Value] = {}
    for step in routine.steps:
        if originals:
            step.inputs = [originals.get(value, value) for value in step.inputs]
        if _is_copy(step) and step.inputs[0] and step.outputs[0]:
            originals[step.outputs[0]] = step.inputs[0]
    routine.outputs = tuple(originals.get(value, value) for value in routine.outputs)


def _is_copy(step: Step) -> bool:
    if step.kernel == "Cast":
        dtype = step.inputs[0] and step.inputs[0].dtype
        # Between equal float8 types, saturation still turns infinities into numbers.
        return dtype == step.attributes["to"] and "float8" not in str(dtype)
    return step.kernel == "Identity"


def drop_unused(routine: Routine) -> None:
    needed: set[Value | None] = set(routine.outputs)
    kept = []
    for step in reversed(routine.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            needed.discard(None)
            kept.append(step)
    routine.steps = kept[::-1]
