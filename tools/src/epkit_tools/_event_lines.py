"""Trace events as lines for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

from epkit_tools._terminal import duration

if TYPE_CHECKING:
    from epkit.diagnostics import TraceEvent


def event_lines(event: TraceEvent) -> Iterator[str]:
    """The lines for one event. Partitions, copies and kernels get none: there are too many."""
    arguments = event["args"]
    session = f"session {arguments['session']}"
    match event["cat"], event["name"]:
        case "State", "session":
            yield from _session(arguments)
        case "State", "session_ended":
            yield from _stamped(arguments, f"{session} closed")
        case "Log", logger:
            yield from _stamped(arguments, f"{arguments['level']} {logger}: {arguments['message']}")
        case "Fallback", "fallback":
            yield from _stamped(arguments, f"FALLBACK {session}: {arguments['message']}")
        case "Fallback", "failover":
            fate = "is lost" if arguments["lost"] else "failed"
            successors = ", ".join(arguments["to"]) or "nothing"
            what = f"{arguments['provider']} {fate}, {successors} took over"
            yield from _stamped(arguments, f"FAILOVER {session}: {what}: {arguments['cause']}")
        case "Fallback", "recovered":
            yield from _stamped(arguments, f"RECOVERED {session}: {arguments['provider']} is back")
        case "Trace", "events_dropped":
            yield from _stamped(arguments, f"{arguments['count']} events were dropped")
        case "Session", "model_run":
            outcome = arguments.get("error") or f"on {', '.join(arguments['providers'])}"
            yield f"{session} run {arguments['run_id']}: {_took(arguments)} {outcome}"
        case "Session", phase:
            yield f"{session} {phase}: {_took(arguments)}"


def _took(arguments: Mapping[str, Any]) -> str:
    return duration(arguments["duration_ns"] / 1e9)


def _stamped(arguments: Mapping[str, Any], text: str) -> Iterator[str]:
    moment = datetime.fromtimestamp(arguments["time"])
    if arguments.get("replayed"):
        stamp = f"earlier, {moment:%Y-%m-%d %H:%M:%S}"
    else:
        stamp = moment.time().isoformat("milliseconds")
    first, *rest = text.split("\n")
    yield f"{stamp} {first}"
    yield from (f"    {line}" for line in rest)


def _session(state: Mapping[str, Any]) -> Iterator[str]:
    reason = "" if state["reason"] == "rundown" else f" {state['reason']}"
    yield f"session {state['session']}{reason}: {state['model']}"
    yield f"  options: {_assigned(state['options'])}"
    for provider in state["providers"]:
        options = f" with {_assigned(provider['options'])}" if provider["options"] else ""
        yield f"  provider {provider['name']} on {provider['device']}{options}"
    placement = state["placement"]
    shares = ", ".join(f"{count} on {name}" for name, count in placement["counts"].items())
    yield f"  nodes: {shares or 'none'}; partitions: {placement['partitions']}"
    for group in placement["refusals"]:
        yield f"  {group['provider']} refused {group['nodes']}: {group['reason']}"
    for fallback in placement["fallbacks"]:
        yield f"  fallback: {fallback}"
    for name, stats in state["stats"].items():
        if stats["runs"] or stats["failovers"]:
            runs = f"{stats['runs']} in {duration(stats['seconds'])}"
            yield f"  runs on {name}: {runs}; failovers: {stats['failovers']}"


def _assigned(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in options.items()) or "defaults"
