"""Finding, starting and stopping listener plugins. Their contract is in `epkit.sdk.events`."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable
from typing import Self

import pluggy

from epkit._entry_points import EntryPoint, cached_entry_points, find_entry_points
from epkit._events import rundown
from epkit._events.bus import Subscription, bus
from epkit._events.logs import core_logger
from epkit.errors import InvalidOption, ProfileError
from epkit.sdk import ProfileLevel, events
from epkit.sdk.events import Event, EventQueue, Interest
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.workers import PeriodicWorker

_NAMED_GROUP = "epkit.listeners"
_DEFAULT_GROUP = "epkit.default_listeners"

_MAIN_HOOKS = (
    "epkit_event",
    "epkit_session_opened",
    "epkit_session_closed",
    "epkit_start_profile",
)
"""A listener needs at least one of these."""

_DEFAULT_INTEREST = Interest(log_level=logging.WARNING, profile=ProfileLevel.RUNS)
_NO_INTEREST = Interest(sessions=False)
_CLOSE_TIMEOUT = 5.0

_active: list[Listener] = []
_start_lock = Lock()
_is_exiting = False


class Listener:
    """A listener plugin that is switched on, until `close()` or the end of its `with` block.

    The plugin gets this same object as its `ListenerControl`.
    """

    def __init__(self, name: str, plugin: object) -> None:
        self.name = name
        self._hooks = _bind_hooks(name, plugin)
        self._has_failed = False
        self._takes_events = False
        self._was_sent_rundown = False
        self._queues: set[EventQueue] = set()
        self._worker = PeriodicWorker(
            f"epkit-listener-{name}", task=self._deliver, finish=self._finish, inherited=True
        )
        self._subscription = Subscription(_DEFAULT_INTEREST, wake=self._worker.wake, inherited=True)
        try:
            self._hooks.epkit_listen(control=self)
        except Exception as error:
            self._close_queues()
            reraise_interruption()
            raise InvalidOption(f"The listener {name!r} cannot start: {error}") from error
        _active.append(self)
        if _implements(self._hooks, "epkit_event"):
            self._takes_events = True
            self._start_thread_if_needed()
            bus.subscribe(self._subscription)

    def set_interest(self, interest: Interest) -> None:
        """Change which events the plugin gets."""
        _check_interest(interest)
        bus.change(self._subscription, interest)
        self._start_thread_if_needed()

    def request_rundown(self) -> None:
        """Send the plugin every live session, then the recent warnings and failovers."""
        for event in rundown.collect():
            self._subscription.put(event)
        self._was_sent_rundown = True
        self._start_thread_if_needed()

    def rundown(self, session: int | None = None) -> list[Event]:
        """The events that `request_rundown` would send, or only those of one session."""
        return rundown.collect(session)

    def open_queue(
        self,
        interest: Interest,
        *,
        session: int | None = None,
        wake: Callable[[], None] | None = None,
    ) -> EventQueue:
        """Start collecting events in a queue that the caller reads."""
        _check_interest(interest)
        return _Queue(Subscription(interest, session=session, wake=wake), self._queues)

    def close(self) -> None:
        """Deliver what is queued and switch the plugin off, waiting five seconds at most."""
        self._takes_events = False
        bus.unsubscribe(self._subscription)
        self._worker.stop(_CLOSE_TIMEOUT)
        self._close_queues()
        if self in _active:
            _active.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_thread_if_needed(self) -> None:
        """A listener that has never asked for an event costs no thread."""
        has_asked = self._was_sent_rundown or self._subscription.interest != _NO_INTEREST
        if self._takes_events and has_asked:
            self._worker.start()

    def _deliver(self) -> None:
        for event in self._subscription.take():
            self._call(self._hooks.epkit_event, event=event)

    def _finish(self) -> None:
        self._call(self._hooks.epkit_unlisten)

    def _close_queues(self) -> None:
        for queue in self._queues.copy():
            queue.close()

    def _call(self, hook: pluggy.HookCaller, **arguments: object) -> None:
        try:
            hook(**arguments)
        except Exception:
            self._report_failure()

    def _report_failure(self) -> None:
        reraise_interruption()
        # Only once, since the report is itself an event that the plugin may fail on.
        if not self._has_failed:
            self._has_failed = True
            core_logger.exception("The listener %r failed, and is not reported again.", self.name)


class _Queue:
    """An `EventQueue`. It is a member of its listener's `open_queues` until it is closed."""

    def __init__(self, subscription: Subscription, open_queues: set[EventQueue]) -> None:
        self._subscription = subscription
        self._open_queues = open_queues
        open_queues.add(self)
        bus.subscribe(subscription)

    def take(self) -> list[Event]:
        return self._subscription.take()

    def close(self) -> None:
        bus.unsubscribe(self._subscription)
        self._open_queues.discard(self)


def listen(listener: str | object) -> Listener:
    """Switch on an installed listener by name, or any object that implements a listener's hooks."""
    if isinstance(listener, str):
        return Listener(listener, _load(listener, _NAMED_GROUP, find_entry_points()))
    return Listener(getattr(listener, "__name__", type(listener).__name__), listener)


def start_automatic() -> None:
    """Switch on the default listeners, and those that `EPKIT_LISTENERS` names, once.

    A listener that cannot start is logged, and does not prevent the session from opening.
    """
    with _start_lock:
        _start_defaults()
    if "EPKIT_LISTENERS" in os.environ:
        _start_from_environment()


def announce_opened(session: int) -> None:
    for listener in _active.copy():
        listener._call(listener._hooks.epkit_session_opened, session=session)


def announce_closed(session: int, *, explicit: bool) -> None:
    """Tell every listener. If `explicit`, then raise the first `ProfileError` that one raised."""
    errors = []
    for listener in _active.copy():
        try:
            listener._hooks.epkit_session_closed(session=session, explicit=explicit)
        except ProfileError as error:
            errors.append(error)
        except Exception:
            listener._report_failure()
    if errors and explicit:
        raise errors[0]


def profile_hook() -> pluggy.HookCaller:
    """`epkit_start_profile` of the first listener that implements it."""
    for listener in _active.copy():
        if _implements(listener._hooks, "epkit_start_profile"):
            return listener._hooks.epkit_start_profile
    raise ProfileError(
        "Profiling needs the distribution epkit-diagnostics, and its listener was not found. "
        "Install it with `pip install epkit-diagnostics`."
    )


def close_for_exit() -> None:
    """Close the listeners that have events to deliver or something to clean up.

    The others stay on, since a later exit handler may still open a session and profile it.
    """
    global _is_exiting
    _is_exiting = True
    for listener in _active.copy():
        if _implements(listener._hooks, "epkit_event", "epkit_unlisten"):
            listener.close()


@functools.cache
def _start_defaults() -> None:
    points = cached_entry_points()
    for name in [point.name for point in points if point.group == _DEFAULT_GROUP]:
        _start_or_log(name, _DEFAULT_GROUP, points, asked_by=_DEFAULT_GROUP)
    if _is_exiting:  # The first session came too late for the exit handler to close them.
        close_for_exit()


@functools.cache
def _start_from_environment() -> None:
    names = os.environ["EPKIT_LISTENERS"].replace(",", " ").split()
    for name in dict.fromkeys(names):
        _start_or_log(name, _NAMED_GROUP, cached_entry_points(), asked_by="EPKIT_LISTENERS")


def _start_or_log(name: str, group: str, points: Iterable[EntryPoint], *, asked_by: str) -> None:
    if all(listener.name != name for listener in _active):
        try:
            Listener(name, _load(name, group, points))
        except InvalidOption as error:
            core_logger.error("%s: %s", asked_by, error)


def _load(name: str, group: str, points: Iterable[EntryPoint]) -> object:
    installed = [point for point in points if point.group == group]
    found = next((point for point in installed if point.name == name), None)
    if found is None:
        known = ", ".join(sorted({point.name for point in installed})) or "none"
        raise InvalidOption(f"No listener is named {name!r}. Installed listeners: {known}.")
    try:
        plugin = found.load()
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
    if not _implements(manager.hook, *_MAIN_HOOKS):
        raise InvalidOption(f"The listener {name!r} has no epkit_event marked with @hookimpl.")
    return manager.hook


def _implements(hooks: pluggy.HookRelay, *any_of: str) -> bool:
    return any(getattr(hooks, name).get_hookimpls() for name in any_of)


def _check_interest(interest: Interest) -> None:
    if interest.profile not in list(ProfileLevel):
        raise InvalidOption(f"{interest.profile!r} is not a ProfileLevel.")
    if not isinstance(interest.log_level, int | None):
        raise InvalidOption(f"{interest.log_level!r} is not one of logging's level numbers.")
