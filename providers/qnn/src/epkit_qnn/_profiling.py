"""QNN's profile events as spans.

QNN says how long each operation took, in microseconds or in the NPU's cycles, but not when. So
the operations are laid end to end, and cycles are scaled to fill the time that the call took.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from epkit.sdk import Span

_NODE = 404
_MICROSECONDS = 1
_UNITS = {_MICROSECONDS: "us", 2: "bytes", 3: "cycles", 4: "count"}
_STEP_NAME = re.compile(r"op\d+_")


def spans_of(
    events: Sequence[tuple[int, int, int, str]],
    steps: Mapping[str, tuple[str, tuple[str, ...]]],
    start_ns: int,
    elapsed_ns: int,
) -> Iterator[Span]:
    """The first span has no duration, and carries the events that concern the whole graph."""
    totals = {
        identifier or f"event {kind}": f"{value} {_UNITS.get(unit, '')}".strip()
        for kind, unit, value, identifier in events
        if kind != _NODE
    }
    yield Span("graphExecute", start_ns, 0, details=totals)

    timed = [event[1:] for event in events if event[0] == _NODE]
    total = sum(value for _, value, _ in timed)
    for unit, value, identifier in timed:
        duration = value * elapsed_ns // max(total, 1)
        if unit == _MICROSECONDS:
            duration = min(duration, value * 1000)
        named = _STEP_NAME.search(identifier)
        name, nodes = steps.get(named[0] if named else "", (identifier.partition(" ")[0], ()))
        yield Span(name, start_ns, duration, nodes, details={_UNITS.get(unit, "value"): value})
        start_ns += duration
