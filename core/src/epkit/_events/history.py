"""The recent warnings and failovers, kept for listeners that come later."""

from __future__ import annotations

import dataclasses
from collections import deque

from epkit._events.bus import Event, bus
from epkit.sdk.events import Failover, Fallback, Log, Recovered

_KEPT = 100

# Apart, so that a talkative vendor library cannot push a failover out.
_logs: deque[Log] = deque(maxlen=_KEPT)
_moves: deque[Fallback | Failover | Recovered] = deque(maxlen=_KEPT)


def publish_and_keep(event: Log | Fallback | Failover | Recovered) -> None:
    if isinstance(event, Log):
        _logs.append(event)
    else:
        _moves.append(event)
    bus.publish(event)


def replay() -> list[Event]:
    """What was kept, oldest first."""
    kept: list[Log | Fallback | Failover | Recovered] = [*_logs.copy(), *_moves.copy()]
    kept.sort(key=lambda event: event.time_ns)
    return [dataclasses.replace(event, replayed=True) for event in kept]
