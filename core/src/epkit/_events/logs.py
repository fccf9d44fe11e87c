"""Joins standard loggers to the event bus, and tells providers when their level changes.

A listener never changes a logger's own level. The logger lets more records through, and those
below the application's level go to the bus alone, so its handlers see no difference.
"""

from __future__ import annotations

import logging
import threading
import traceback
from collections.abc import Callable

from epkit._events.bus import bus
from epkit._events.history import publish_and_keep
from epkit.sdk import get_logger
from epkit.sdk.events import Log
from epkit_graph.support.interruptions import reraise_interruption

MAX_MESSAGE_LENGTH = 16_384


class _LevelCache(dict[int, bool]):
    """Stands in for a logger's cache of levels, which `logging` clears whenever any level changes.

    That is the only notice it gives of `setLevel` on a logger or on one of its ancestors.
    """

    def clear(self) -> None:
        super().clear()
        refresh()


class _Tap:
    """One logger, and the provider to tell about its level."""

    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.on_change: Callable[[int], None] | None = None
        self.announced: int | None = None
        # Set on the instance, because the logger may exist already, and be of any class.
        vars(logger).update(
            isEnabledFor=self._is_enabled_for, handle=self._handle, _cache=_LevelCache()
        )

    def announce(self) -> None:
        level = self._level()
        if level == self.announced or self.on_change is None:
            return
        self.announced = level
        try:
            self.on_change(level)
        except Exception as error:
            reraise_interruption()
            core_logger.warning("%s cannot follow its log level: %s", self.logger.name, error)

    def _application_level(self) -> int:
        return max(self.logger.getEffectiveLevel(), self.logger.manager.disable + 1)

    def _level(self) -> int:
        level = self._application_level()
        return level if _listened_level is None else min(level, _listened_level)

    def _is_enabled_for(self, level: int) -> bool:
        # Takes no lock: a vendor's thread may ask while `setLevel` is calling into its library.
        return level >= self._level()

    def _handle(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            publish_and_keep(_to_event(record))
        elif _listened_level is not None:
            bus.publish(_to_event(record))
        if record.levelno >= self._application_level():
            type(self.logger).handle(self.logger, record)


def _to_event(record: logging.LogRecord) -> Log:
    try:
        message = record.getMessage()
    except Exception:  # A faulty format; the application's handlers report it.
        reraise_interruption()
        message = str(record.msg)
    if record.exc_info and record.exc_info[1] is not None:
        message += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
    return Log(logger=record.name, level=record.levelno, message=message[:MAX_MESSAGE_LENGTH])


def follow_log_level(provider: str, on_change: Callable[[int], None] | None) -> None:
    """Feed a provider's logger to listeners. Call `on_change` with its level, now and on change."""
    logger = get_logger(provider)
    if logger.name not in _taps:
        _taps[logger.name] = _Tap(logger)
    tap = _taps[logger.name]
    tap.on_change, tap.announced = on_change, None
    refresh()


def refresh() -> None:
    """Bring providers up to date.

    Never waits, since the caller may hold `logging`'s lock, which a provider's hook may need. A
    thread that is already at work makes one more round instead.
    """
    global _listened_level, _outdated
    _outdated = True
    while _outdated and _refreshing.acquire(blocking=False):
        try:
            _outdated = False
            _listened_level = bus.log_level()
            for tap in list(_taps.values()):
                tap.announce()
        finally:
            _refreshing.release()


def reset_in_child() -> None:
    global _refreshing
    _refreshing = threading.Lock()
    refresh()


_listened_level: int | None = None
_outdated = False
_refreshing = threading.Lock()

core_logger = logging.getLogger("epkit")
_taps = {core_logger.name: _Tap(core_logger)}
bus.watch(refresh)
