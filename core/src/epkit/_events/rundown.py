"""The live sessions of the process, and what a late listener is told about them."""

from __future__ import annotations

from collections.abc import Callable

from epkit._events import history
from epkit._events.bus import Event
from epkit.sdk.events import SessionState

describers: dict[int, Callable[[], SessionState | None]] = {}
"""By session id, for each session that is ready to run."""


def rundown() -> list[Event]:
    """Every live session, then the recent warnings and failovers."""
    states = [describe() for describe in list(describers.values())]
    return [*filter(None, states), *history.replay()]
