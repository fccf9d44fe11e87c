"""Turning any Python value into one that JSON can hold."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

MAX_TEXT_LENGTH = 16_384

_MAX_DEPTH = 16


def to_json_value(value: object, depth: int = _MAX_DEPTH) -> Any:
    """A copy of `value` for strict JSON. Unknown types, NaN and infinities become strings.

    Long strings and deep nesting are truncated.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value[:MAX_TEXT_LENGTH]
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if depth == 0:
        return "..."
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_json_value(item, depth - 1) for item in value]
    return str(value)[:MAX_TEXT_LENGTH]
