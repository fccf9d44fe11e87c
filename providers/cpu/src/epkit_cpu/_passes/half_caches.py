"""Leaving a float16 or bfloat16 cache in its own type.

Halves are computed in float32, so a cache is lowered with a Cast before and after its attention.
Those would convert its whole capacity for every token, and keep it from being updated in place.
"""

from __future__ import annotations

from epkit.sdk import DataType, Value
from epkit_cpu._kernels import Cast, GroupQueryAttention
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_PRESENTS = slice(1, 3)


def keep_half_caches(routine: Routine) -> None:
    flow = Dataflow(routine)
    absorbed: set[Step[Cast]] = set()
    for step in routine.steps_of(GroupQueryAttention):
        attention = step.kernel
        key, value = _widened(flow, attention.past_key), _widened(flow, attention.past_value)
        readers = [flow.sole_reader(present, Cast) for present in step.outputs[_PRESENTS]]
        casts = [each for each in readers if each]
        if key is None or value is None or len(casts) != 2:
            continue
        if all(each.kernel.to == key.dtype == value.dtype for each in casts):
            attention.past_key, attention.past_value = key, value
            step.outputs[_PRESENTS] = [each.output for each in casts]
            absorbed.update(casts)
    routine.steps = [step for step in routine.steps if step not in absorbed]


def _widened(flow: Dataflow, value: Value | None) -> Value | None:
    """The halves that `value` is the float32 form of, if it is one."""
    cast = flow.producer(value, Cast)
    is_widening = cast and cast.kernel.to == DataType.FLOAT and cast.kernel.x.dtype in _HALVES
    return cast.kernel.x if cast and is_widening else None
