"""The ETW provider, and what it asks of epkit for the traces that have enabled it."""

from __future__ import annotations

import sys
from typing import NamedTuple

from epkit.sdk import events, hookimpl
from epkit_etw._advapi import Control, Registration
from epkit_etw._records import LOG_LEVELS, Keyword, Level, Record, records
from epkit_etw._tracelogging import encode_event, provider_guid, provider_traits

PROVIDER_NAME = "Epkit"
PROVIDER_GUID = provider_guid(PROVIDER_NAME)

_NOTHING = events.Interest(sessions=False)

_registered: dict[str, EtwListener] = {}
"""By library. A second listener would write every event twice, so it stays idle."""


class _Filter(NamedTuple):
    """What the running traces want, all together. A level or an `any_of` of 0 means everything."""

    level: int
    any_of: int
    all_of: int

    def passes(self, level: Level, keyword: Keyword) -> bool:
        if self.level and level > self.level:
            return False
        matches_any = not self.any_of or bool(keyword.value & self.any_of)
        return not keyword or (matches_any and keyword.value & self.all_of == self.all_of)

    def interest(self) -> events.Interest:
        logs = [LOG_LEVELS[level] for level in Level if self.passes(level, Keyword.LOGS)]
        profile = events.ProfileLevel.OFF
        if self.passes(Level.VERBOSE, Keyword.PROFILING):
            profile = events.ProfileLevel.KERNELS
        elif self.passes(Level.INFO, Keyword.PROFILING):
            profile = events.ProfileLevel.RUNS
        return events.Interest(
            sessions=self.passes(Level.WARNING, Keyword.SESSION),
            log_level=min(logs, default=None),
            profile=profile,
        )


class EtwListener:
    """An ETW provider. It asks epkit for nothing until a trace enables it.

    `library` is for tests: the path of a stand-in for advapi32.
    """

    def __init__(self, library: str | None = None) -> None:
        if library is None and sys.platform != "win32":
            raise OSError("Event Tracing for Windows needs Windows; elsewhere use `epkit trace`")
        self._library = library or "advapi32"
        self._filter: _Filter | None = None
        self._lost = 0

    @hookimpl
    def epkit_listen(self, control: events.ListenerControl) -> None:
        self._control = control
        control.set_interest(_NOTHING)
        if self._library not in _registered:
            self._registration = Registration(self._library, provider_traits(PROVIDER_NAME))
            self._registration.open(PROVIDER_GUID, self._on_control)
            _registered[self._library] = self

    @hookimpl
    def epkit_event(self, event: events.Event) -> None:
        wanted = self._filter
        if wanted is None:
            return
        if self._lost and self._write(next(records(events.EventsDropped(count=self._lost)))):
            self._lost = 0
        for record in records(event):
            if wanted.passes(record.level, record.keyword) and not self._write(record):
                self._lost += 1

    @hookimpl
    def epkit_unlisten(self) -> None:
        if _registered.get(self._library) is self:
            del _registered[self._library]
            self._registration.close()

    def _write(self, record: Record) -> bool:
        encoded = encode_event(record.name, record.fields)
        return self._registration.write(record.level, record.keyword, *encoded)

    def _on_control(self, code: int, level: int, any_of: int, all_of: int) -> None:
        if code == Control.ENABLE:
            self._filter = _Filter(level, any_of, all_of)
            self._control.request_rundown()
            self._control.set_interest(self._filter.interest())
        elif code == Control.DISABLE:
            self._filter = None
            self._control.set_interest(_NOTHING)
        elif code == Control.CAPTURE_STATE:  # A trace may ask just before it stops.
            for event in self._control.rundown():
                self.epkit_event(event)
