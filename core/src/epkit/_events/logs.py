"""Connects standard loggers to the event bus, and tells providers when their log level changes.

A listener never changes a logger's own level. Instead the logger lets more records through, and
sends those below the application's level only to the bus, so its handlers see no difference.

This takes two patches of epkit's own loggers, because `logging` has no public means for either
purpose. `_ConnectedLogger` and `_LevelCache` give the reasons.
"""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable

from epkit._events.bus import bus
from epkit._events.rundown import publish_and_keep
from epkit.sdk import get_logger
from epkit.sdk.events import Log
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.json_values import MAX_TEXT_LENGTH
from epkit_platform import after_fork


class _ConnectedLogger(logging.Logger):
    """A logger that also serves listeners.

    A handler or a filter cannot do this. Neither sees a record below the logger's level, which
    belongs to the application, or any record of a logger that `dictConfig` has disabled.
    """

    def isEnabledFor(self, level: int) -> bool:
        # Takes no lock: a vendor's thread may ask while `setLevel` is calling into its library.
        return level >= _lowest_wanted_level(self)

    def handle(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            publish_and_keep(_to_event(record))
        elif _listeners_level is not None:
            bus.publish(_to_event(record))
        if record.levelno >= _application_level(self):
            super().handle(record)


class _LevelCache(dict[int, bool]):
    """Replaces the private level cache of the logger `epkit`, to learn of level changes.

    A provider must hear of a new level before `setLevel` returns. `logging` has no callback for
    that, but it clears the cache of every logger whenever the level of any logger changes.
    """

    def clear(self) -> None:
        super().clear()
        _refresh()


class _LevelFollower:
    """A provider's callback, and the level that it was last given."""

    def __init__(self, logger: logging.Logger, on_change: Callable[[int], None]) -> None:
        self._logger = logger
        self._on_change = on_change
        self._level: int | None = None

    def update(self) -> None:
        level = _lowest_wanted_level(self._logger)
        if level == self._level:
            return
        self._level = level
        try:
            self._on_change(level)
        except Exception as error:
            reraise_interruption()
            core_logger.warning("%s cannot follow its log level: %s", self._logger.name, error)


def follow_log_level(provider: str, on_change: Callable[[int], None] | None) -> None:
    """Feed a provider's logger to listeners. Call `on_change` with its level, now and on change."""
    logger = _connect(get_logger(provider))
    if on_change is None:
        _followers.pop(provider, None)
    else:
        _followers[provider] = _LevelFollower(logger, on_change)
    _refresh()


def _connect(logger: logging.Logger) -> logging.Logger:
    """Make a logger a `_ConnectedLogger`, keeping any class that the application gave it.

    `setLoggerClass` would affect the whole process, and miss a logger that exists already.
    """
    if not isinstance(logger, _ConnectedLogger):
        original = type(logger)
        logger.__class__ = type(original.__name__, (_ConnectedLogger, original), {})
    return logger


def _application_level(logger: logging.Logger) -> int:
    return max(logger.getEffectiveLevel(), logger.manager.disable + 1)


def _lowest_wanted_level(logger: logging.Logger) -> int:
    level = _application_level(logger)
    return level if _listeners_level is None else min(level, _listeners_level)


def _to_event(record: logging.LogRecord) -> Log:
    try:
        message = record.getMessage()
    except Exception:  # A faulty format string. The application's handlers report it.
        reraise_interruption()
        message = str(record.msg)
    if record.exc_info and record.exc_info[1] is not None:
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    return Log(logger=record.name, level=record.levelno, message=message[:MAX_TEXT_LENGTH])


def _refresh() -> None:
    """Recompute the levels, and pass any change on to the providers.

    This never blocks, since the caller may hold `logging`'s lock, which a provider's hook may need.
    If another thread is already refreshing, that thread repeats its work instead.
    """
    global _listeners_level, _outdated
    _outdated = True
    while _outdated and _refreshing.acquire(blocking=False):
        try:
            _outdated = False
            _listeners_level = bus.log_level()
            for follower in list(_followers.values()):
                follower.update()
        finally:
            _refreshing.release()


def _reset_in_child() -> None:
    global _refreshing
    _refreshing = threading.Lock()
    _refresh()


_followers: dict[str, _LevelFollower] = {}
_listeners_level: int | None = None
_outdated = False
_refreshing = threading.Lock()

core_logger = _connect(logging.getLogger("epkit"))
core_logger._cache = _LevelCache()  # type: ignore[attr-defined]
bus.watch(_refresh)
after_fork(_reset_in_child)
