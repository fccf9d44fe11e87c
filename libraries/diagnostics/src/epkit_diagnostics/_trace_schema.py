"""Validates the messages of the channel, so that their readers can rely on the fields.

A pattern is a type, a test, a list of one pattern for all items, or a dict of patterns by key, in
which the key `...` stands for all keys. Unknown keys and categories are accepted.
"""

from __future__ import annotations

from typing import Any

from epkit_diagnostics._trace_format import DROPPED_NAME

_MAX_UNIX_TIME = 10**11


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MAX_UNIX_TIME


def _anything(value: Any) -> bool:
    return True


_GREETING = {"command": [str], "rundown": _count}
_EVENT = {"cat": str, "name": str, "ph": str, "args": {"session": _anything}}
_TIMED = {"duration_ns": _count}
_INSTANT = {"time": _seconds}
_SESSION = {
    "reason": str,
    "model": str,
    "options": dict,
    "providers": [{"name": str, "device": str, "options": dict}],
    "placement": {
        "counts": {...: _count},
        "partitions": _count,
        "fallbacks": [str],
        "refusals": [{"provider": str, "reason": str, "nodes": _count}],
    },
    "stats": {...: {"runs": _count, "seconds": _seconds, "failovers": _count}},
}


def fault_in_greeting(message: Any) -> str | None:
    return _fault(message, _GREETING, "greeting")


def fault_in_event(message: Any) -> str | None:
    """The path of the first field that is missing or invalid, such as `event.args.time`."""
    if fault := _fault(message, _EVENT, "event"):
        return fault
    return _fault(message["args"], _arguments_of(message["cat"], message["name"]), "event.args")


def _arguments_of(category: str, name: str) -> dict[str, Any]:
    match category, name:
        case "Session", "model_run":
            return {**_TIMED, "run_id": _count, "providers": [str]}
        case "Session" | "Partition" | "Copy" | "Node" | "Kernel", _:
            return _TIMED
        case "State", "session":
            return {**_INSTANT, **_SESSION}
        case "State", "session_ended":
            return _INSTANT
        case "Log", _:
            return {**_INSTANT, "level": str, "message": str}
        case "Fallback", "fallback":
            return {**_INSTANT, "message": str}
        case "Fallback", "failover":
            return {**_INSTANT, "provider": str, "cause": str, "to": [str], "lost": bool}
        case "Fallback", "recovered":
            return {**_INSTANT, "provider": str}
        case "Trace", _ if name == DROPPED_NAME:
            return {**_INSTANT, "count": _count}
    return {}


def _fault(value: Any, pattern: Any, path: str) -> str | None:
    if isinstance(pattern, type):
        return None if isinstance(value, pattern) else path
    if callable(pattern):
        return None if pattern(value) else path
    if type(value) is not type(pattern):
        return path
    if isinstance(pattern, list):
        parts = [(index, pattern[0]) for index in range(len(value))]
    elif ... in pattern:
        parts = [(key, pattern[...]) for key in value]
    elif missing := pattern.keys() - value.keys():
        return f"{path}.{min(missing)}"
    else:
        parts = list(pattern.items())
    faults = (_fault(value[key], part, f"{path}.{key}") for key, part in parts)
    return next(filter(None, faults), None)
