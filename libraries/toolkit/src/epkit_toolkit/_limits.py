"""The limits that support tables and patterns put on attributes and tensors."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import DataType, Value

Limit: TypeAlias = Any
"""What a value may be:

- `...`: anything.
- A list, set or range: one of these. A list attribute also fits if each of its items does.
- A function: whatever it is true for. The first line of its docstring describes it.
- A number, string or tuple: exactly that.
"""

AttributeLimits: TypeAlias = Mapping[str, Limit] | Iterable[str]
"""A limit for each attribute, or only the names of attributes that may have any value."""

_CHOICES = (list, set, frozenset, range)


def attribute_limits(given: AttributeLimits) -> dict[str, Limit]:
    if isinstance(given, Mapping):
        return dict(given)
    return dict.fromkeys([given] if isinstance(given, str) else given, ...)


def fits(value: Any, limit: Limit) -> bool:
    if limit is ...:
        return True
    if callable(limit):
        return bool(limit(value))
    if not isinstance(limit, _CHOICES):
        return _equal(value, limit)
    if isinstance(limit, range) and isinstance(value, int):
        return value in limit
    if not isinstance(limit, range) and any(_equal(value, choice) for choice in limit):
        return True
    return isinstance(value, tuple) and all(fits(item, limit) for item in value)


def is_single_value(limit: Limit) -> bool:
    return not (limit is ... or callable(limit) or isinstance(limit, _CHOICES))


def described(limit: Limit) -> str:
    """The words that complete "it must be ..."."""
    if limit is ...:
        return "anything"
    if callable(limit):
        summary = (inspect.getdoc(limit) or "Within the provider's limits").splitlines()[0]
        return summary[0].lower() + summary[1:].rstrip(".")
    if isinstance(limit, range) and limit.step == 1 and len(limit) > 2:
        return f"from {limit[0]} to {limit[-1]}"
    if isinstance(limit, _CHOICES):
        choices = sorted(limit, key=repr) if isinstance(limit, set | frozenset) else limit
        return either(map(shown, choices))
    return shown(limit)


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(shown, value))})"
    if isinstance(value, np.ndarray):
        return f"a tensor of shape {value.shape}"
    return f"{value:g}" if isinstance(value, float) else repr(value)


def either(words: Iterable[object]) -> str:
    *most, last = list(map(str, words)) or ["nothing"]
    return f"{', '.join(most)} or {last}" if most else last


def type_fault(value: Value, types: Collection[DataType] | None) -> str | None:
    """The words that follow the value's name in a refusal. With no `types`, any tensor will do."""
    if value.dtype is None:
        return f"must be a tensor, not {value.type}" if value.type else "has an unknown type"
    if types is not None and value.dtype not in types:
        return f"must be {either(sorted(types))}, not {value.dtype}"
    return None


def rank_fault(value: Value, ranks: Limit) -> str | None:
    """Like `type_fault`."""
    if ranks is ... or (value.rank is not None and fits(value.rank, ranks)):
        return None
    found = "an unknown one" if value.rank is None else value.rank
    return f"must have a rank that is {described(ranks)}, not {found}"


def _equal(value: Any, wanted: Any) -> bool:
    if isinstance(value, tuple) and isinstance(wanted, tuple):
        return len(value) == len(wanted) and all(map(_equal, value, wanted))
    if isinstance(value, np.ndarray):
        return np.array_equal(value.ravel(), np.ravel(wanted))
    if isinstance(value, float) and isinstance(wanted, float):
        return bool(np.float32(value) == np.float32(wanted))  # As models store attributes.
    return bool(value == wanted)
