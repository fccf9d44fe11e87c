"""epkit's logs, fallbacks and failovers, in onnxruntime's log."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from ctypes import c_int

from epkit._events.bus import Subscription, bus
from epkit.sdk import events
from epkit_graph.support.concurrency import Lock
from epkit_onnxruntime._native import LOG_LEVELS, severity_of
from epkit_onnxruntime._plugin.api import Address, Api


class Logger:
    """One of onnxruntime's. It takes the levels of `logging`."""

    def __init__(self, api: Api, address: Address) -> None:
        self._api, self._address = api, address

    @property
    def level(self) -> int:
        severity: int = self._api.get("Logger_GetLoggingSeverityLevel", self._address, kind=c_int)
        return LOG_LEVELS[severity]

    def log(self, level: int, message: str) -> None:
        self._api.log(self._address, severity_of(level), message)


class _Forwarder(Subscription):
    """Writes events as they are published, for as long as onnxruntime has a session with us.

    They go to the environment's logger. Some come from epkit's own threads, and a session's logger
    may be destroyed before the plugin hears that the session has ended.
    """

    def __init__(self) -> None:
        super().__init__(events.Interest(), inherited=True)
        self._loggers: dict[object, Logger] = {}
        self._models: dict[int | None, str] = {}
        self._thread = threading.local()
        self._change = Lock()

    def add(self, user: object, logger: Logger) -> None:
        interest = events.Interest(log_level=logger.level)
        with self._change:
            self._loggers = {**self._loggers, user: logger}
            if len(self._loggers) == 1:
                bus.subscribe(self)
            if interest != self.interest:
                bus.change(self, interest)

    def remove(self, user: object) -> None:
        with self._change:
            self._loggers = {key: each for key, each in self._loggers.items() if key is not user}
            if not self._loggers:
                bus.unsubscribe(self)

    @contextlib.contextmanager
    def opening(self, model: str) -> Iterator[None]:
        """A session that this thread opens within the block is one of onnxruntime's."""
        self._thread.model = model
        try:
            yield
        finally:
            del self._thread.model

    def put(self, event: events.Event) -> None:
        if event.session is not None and hasattr(self._thread, "model"):
            self._models.setdefault(event.session, self._thread.model)
        model = self._models.get(event.session)
        match event:
            case events.Log():
                self._write(event.level, f"{event.logger}: {event.message}")
            case events.SessionEnded():
                self._models.pop(event.session, None)
            case events.Fallback() if model:
                self._write(logging.WARNING, f"{model}: {event.message}")
            case events.Failover() if model:
                what = "lost its device" if event.lost else "had a device failure"
                outcome = f"so epkit's {' and '.join(map(repr, event.to))} serves: {event.cause}"
                self._write(
                    logging.WARNING, f"{model}: provider {event.provider!r} {what}, {outcome}"
                )
            case events.Recovered() if model:
                self._write(logging.WARNING, f"{model}: provider {event.provider!r} works again")

    def _write(self, level: int, message: str) -> None:
        if (logger := next(reversed(self._loggers.values()), None)) is not None:
            logger.log(level, message)


forwarder = _Forwarder()
