"""Switching listener plugins on and off. Their contract is in `epkit.sdk.events`."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Sequence
from typing import Self

import pluggy

from epkit._events.bus import Event, Interest, Subscription, bus
from epkit._events.logs import core_logger
from epkit._events.reader import Reader
from epkit._events.rundown import rundown
from epkit._events.session import last_at_exit
from epkit.errors import InvalidOption
from epkit.sdk import ProfileLevel, events
from epkit_graph.support.interruptions import reraise_interruption

ENTRY_POINT_GROUP = "epkit.listeners"

_DEFAULT_INTEREST = Interest(log_level=logging.WARNING, profile=ProfileLevel.RUNS)
_CLOSE_PATIENCE = 5.0

_active: list[Listener] = []


class Listener:
    """A listener plugin that is switched on, until `close()` or the end of its `with` block."""

    def __init__(self, name: str, plugin: object) -> None:
        self.name = name
        self._hooks = _bind_hooks(name, plugin)
        self._subscription = Subscription(_DEFAULT_INTEREST, inherited=True)
        self._reader = Reader(
            f"epkit-listener-{name}", self._subscription, deliver=self._deliver, finish=self._finish
        )
        self._has_failed = False
        try:
            self._hooks.epkit_listen(control=self)
        except Exception as error:
            reraise_interruption()
            raise InvalidOption(f"The listener {name!r} cannot start: {error}") from error
        _active.append(self)
        self._reader.start()

    def set_interest(self, interest: Interest) -> None:
        """Change which events the plugin gets."""
        if interest.profile not in list(ProfileLevel):
            raise InvalidOption(f"{interest.profile!r} is not a ProfileLevel.")
        if not isinstance(interest.log_level, int | None):
            raise InvalidOption(f"{interest.log_level!r} is not one of logging's level numbers.")
        bus.change(self._subscription, interest)

    def request_rundown(self) -> None:
        """Send the plugin every live session, then the recent warnings and failovers."""
        for event in rundown():
            self._subscription.put(event)

    def close(self) -> None:
        """Deliver what is queued and switch the plugin off. A stuck one is given five seconds."""
        self._reader.close(_CLOSE_PATIENCE)
        if self in _active:
            _active.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deliver(self, batch: Sequence[Event]) -> None:
        for event in batch:
            try:
                self._hooks.epkit_event(event=event)
            except Exception:
                self._report_failure()

    def _finish(self) -> None:
        try:
            self._hooks.epkit_unlisten()
        except Exception:
            self._report_failure()

    def _report_failure(self) -> None:
        reraise_interruption()
        # Only once, since the report is itself an event that the plugin may fail on.
        if not self._has_failed:
            self._has_failed = True
            core_logger.exception("The listener %r failed, and is not reported again.", self.name)


def listen(listener: str | object) -> Listener:
    """Switch on an installed listener by name, or any object that implements `epkit_event`."""
    if isinstance(listener, str):
        return Listener(listener, _load(listener))
    return Listener(getattr(listener, "__name__", type(listener).__name__), listener)


@functools.cache
def start_from_environment() -> None:
    """Switch on what `EPKIT_LISTENERS` names, once. A broken listener does not stop a session."""
    names = os.environ.get("EPKIT_LISTENERS", "").replace(",", " ").split()
    for name in dict.fromkeys(names):
        if all(listener.name != name for listener in _active):
            try:
                listen(name)
            except InvalidOption as error:
                core_logger.error("EPKIT_LISTENERS: %s", error)


def _close_all() -> None:
    for listener in _active.copy():
        listener.close()


def _load(name: str) -> object:
    import importlib_metadata  # Slow to import, and most processes have no listener.

    installed = importlib_metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        known = ", ".join(sorted(installed.names)) or "none"
        raise InvalidOption(f"No listener is named {name!r}. Installed listeners: {known}.")
    try:
        plugin = installed[name].load()
        return plugin() if isinstance(plugin, type) else plugin
    except Exception as error:
        reraise_interruption()
        raise InvalidOption(f"The listener {name!r} cannot be loaded: {error!r}") from error


def _bind_hooks(name: str, plugin: object) -> pluggy.HookRelay:
    manager = pluggy.PluginManager("epkit")
    manager.add_hookspecs(events)
    try:
        manager.register(plugin, name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise InvalidOption(f"The listener {name!r} breaks the contract: {error}") from error
    if not manager.hook.epkit_event.get_hookimpls():
        raise InvalidOption(f"The listener {name!r} has no epkit_event marked with @hookimpl.")
    return manager.hook


last_at_exit.append(_close_all)
