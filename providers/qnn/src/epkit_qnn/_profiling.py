"""QNN's profile events as spans.

QNN says how long each operation took, in microseconds or in the NPU's cycles, but not when. So
the operations are laid end to end, and cycles are scaled to fill the time that the call took.
"""

from __future__ import annotations

import csv
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from epkit.sdk import InvalidOption, Span
from epkit_qnn._log import logger

Events: TypeAlias = Sequence[tuple[int, int, int, str]]
Steps: TypeAlias = Mapping[str, tuple[str, tuple[str, ...]]]

_NODE = 404
_MICROSECONDS = 1
_UNITS = {_MICROSECONDS: "us", 2: "bytes", 3: "cycles", 4: "count"}
_STEP_NAME = re.compile(r"op\d+_")


def spans_of(events: Events, steps: Steps, start_ns: int, elapsed_ns: int) -> Iterator[Span]:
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
        name, nodes = _step_of(identifier, steps)
        yield Span(name, start_ns, duration, nodes, details={_UNITS.get(unit, "value"): value})
        start_ns += duration


def _step_of(identifier: str, steps: Steps) -> tuple[str, tuple[str, ...]]:
    named = _STEP_NAME.search(identifier)
    return steps.get(named[0] if named else "", (identifier.partition(" ")[0], ()))


class EventFile:
    """A CSV file that gains a row for each event of each run."""

    _lock = threading.Lock()  # Several sessions may name one file.

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        try:
            self._append([])
        except OSError as error:
            raise InvalidOption(f"`profiling_file_path` cannot be written: {error}") from None

    def write(self, run_id: int, events: Events, steps: Steps) -> None:
        rows = [
            (run_id, name, value, _UNITS.get(unit, unit), " ".join(_step_of(name, steps)[1]))
            for _, unit, value, name in events
        ]
        try:
            self._append(rows)
        except OSError as error:  # Profiling never fails an inference.
            logger.warning("QNN's events are not written: %s", error)

    def _append(self, rows: list[tuple[int, str, int, str | int, str]]) -> None:
        with self._lock, open(self._path, "a", encoding="utf-8", newline="") as file:
            header = [] if file.tell() else [("run", "event", "value", "unit", "nodes")]
            csv.writer(file).writerows([*header, *rows])
