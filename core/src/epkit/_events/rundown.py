"""The rundown, which brings a listener that starts late up to date.

It consists of the state of each live session, and the most recent warnings and failovers.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from epkit._events.bus import bus
from epkit.sdk.events import Event, Failover, Fallback, Log, Recovered, SessionState

_Replayable: TypeAlias = Log | Fallback | Failover | Recovered

_HISTORY_LENGTH = 100

live_sessions: dict[int, Callable[[], SessionState | None]] = {}
"""For the id of each session that is ready to run, a function that gives its current state."""

# Two histories, so that a vendor library that logs a lot cannot push out a failover.
_recent_logs: deque[_Replayable] = deque(maxlen=_HISTORY_LENGTH)
_recent_fallbacks: deque[_Replayable] = deque(maxlen=_HISTORY_LENGTH)


def publish_and_keep(event: _Replayable) -> None:
    """Publish an event, and keep it for later rundowns."""
    history = _recent_logs if isinstance(event, Log) else _recent_fallbacks
    history.append(event)
    bus.publish(event)


def collect(session: int | None = None) -> list[Event]:
    """The rundown of one session or of the whole process: states first, then history in order."""
    states = [state() for key, state in live_sessions.copy().items() if session in (None, key)]
    history = [*_recent_logs.copy(), *_recent_fallbacks.copy()]
    history.sort(key=lambda event: event.time_ns)
    replayed = [
        dataclasses.replace(event, replayed=True)
        for event in history
        if session in (None, event.session)
    ]
    return [*filter(None, states), *replayed]
