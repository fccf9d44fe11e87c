"""The listener behind `session.profile()`, `start_profiling()` and `enable_profiling`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from epkit.sdk import ProfileLevel, events, hookimpl

if TYPE_CHECKING:
    from epkit_diagnostics._profile import Profile

_IMPLICIT_CLOSE_TIMEOUT = 10.0
"""Seconds that garbage collection or the interpreter's exit waits for a trace to be written."""


class Profiler:
    """Starts profiles, and ends those of a session when it closes."""

    def __init__(self) -> None:
        self._sessions: dict[Profile, int | None] = {}

    @hookimpl
    def epkit_listen(self, control: events.ListenerControl) -> None:
        self._control = control

    @hookimpl
    def epkit_start_profile(
        self,
        session: int | None,
        path: str | os.PathLike[str] | None,
        level: ProfileLevel,
        inputs: Sequence[str],
    ) -> Profile:
        """With a `session` of `None`, the profile records all sessions."""
        # Every process with a session loads this module, but few of them record a profile.
        from epkit_diagnostics._profile import Profile

        for earlier in self._sessions.copy():
            if earlier._ended:
                self._sessions.pop(earlier, None)
        profile = Profile(self._control, session, path, level, inputs)
        self._sessions[profile] = session
        return profile

    @hookimpl
    def epkit_session_closed(self, session: int, explicit: bool) -> None:
        profiles = [profile for profile, owner in self._sessions.copy().items() if owner == session]
        for profile in profiles:
            self._sessions.pop(profile, None)
            profile._stop(None if explicit else _IMPLICIT_CLOSE_TIMEOUT)
        if explicit:  # Only now, so that one profile's error leaves no other running.
            for profile in profiles:
                profile.end()
