"""Specialising partitions for each combination of buckets, before any run shows the shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

from epkit._planning.padding_rules import PaddingRules
from epkit._planning.plan import PerShape, Plan, Step
from epkit.errors import InvalidOption
from epkit.sdk import TensorType, Value, ValueType

MAX_COMBINATIONS = 256


def padded_types(
    rules: PaddingRules, input_types: Mapping[Value, ValueType]
) -> Iterator[dict[Value, ValueType]]:
    """The types of the inputs, for each combination of buckets that a run can have."""
    choices = [each.sizes for each in rules.buckets.values()]
    if (count := math.prod(map(len, choices))) > MAX_COMBINATIONS:
        raise InvalidOption(
            f"the buckets have {count} combinations, and at most {MAX_COMBINATIONS} are compiled"
        )
    for combination in itertools.product(*choices):
        sizes = dict(zip(rules.buckets, combination, strict=True))
        if all(sizes.get(str(m.tokens), 0) <= sizes.get(m.total, math.inf) for m in rules.masks):
            yield {value: _sized(each, value, rules, sizes) for value, each in input_types.items()}


def specialize(plan: Plan, step: Step, values: Mapping[str, Value]) -> Plan | None:
    """The plan of a per-shape step, if `values` have all the shapes and contents that it needs."""
    action = step.action
    assert isinstance(action, PerShape)
    types, contents = {}, {}
    for position, slot in enumerate(step.inputs):
        value = values.get(plan.slots[slot].name, Value(""))
        if (
            value.type is None
            or value.shape is None
            or not all(type(d) is int for d in value.shape)
        ):
            return None
        types[position] = value.type
        if position in action.constants:
            if (array := value.constant) is None:
                return None
            contents[position] = array
    return action.specialize(types, contents)


def _sized(
    declared: ValueType, value: Value, rules: PaddingRules, sizes: Mapping[str, int]
) -> ValueType:
    if not isinstance(declared, TensorType) or declared.shape is None:
        return declared
    shape = list(declared.shape)
    for axis, terms in rules.inputs.get(value.name, {}).items():
        parts = [sizes.get(term) if isinstance(term, str) else term for term in terms]
        if None not in parts:
            shape[axis] = sum(filter(None, parts))
    return TensorType(declared.dtype, tuple(shape))
