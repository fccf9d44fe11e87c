"""Removing steps that do nothing, or whose results nothing reads."""

from __future__ import annotations

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Cast, Identity
from epkit_cpu._steps import Routine


def drop_copies(routine: Routine) -> None:
    """Where a step's output equals its input, let its readers read that input."""
    originals: dict[Value | None, Value] = {}
    for step in routine.steps:
        kernel = step.kernel
        if originals:
            kernel.inputs = [originals.get(value, value) for value in kernel.inputs]
        if (copied := _copied_value(kernel)) and step.output:
            originals[step.output] = copied
    routine.outputs = tuple(originals.get(value, value) for value in routine.outputs)


def _copied_value(kernel: Kernel) -> Value | None:
    if isinstance(kernel, Identity):
        return kernel.x
    if isinstance(kernel, Cast) and kernel.x.dtype == kernel.to:
        # Between equal float8 types, saturation still turns infinities into numbers.
        return None if "float8" in str(kernel.x.dtype) else kernel.x
    return None


def drop_unused(routine: Routine) -> None:
    needed: set[Value | None] = set(routine.outputs)
    kept = []
    for step in reversed(routine.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.kernel.inputs)
            needed.discard(None)
            kept.append(step)
    routine.steps = kept[::-1]
