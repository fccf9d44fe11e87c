"""Bringing epkit's logs and warnings to a program that knows onnxruntime's logging function."""

from __future__ import annotations

import logging
import sys
import threading
import warnings
from typing import Any

from epkit.errors import FallbackWarning, InvalidOption
from epkit_graph.support.exit import at_exit
from epkit_onnxruntime._c_api.callbacks import LOG_FUNCTION, Callback, callback
from epkit_onnxruntime._native import LOG_LEVELS, severity_of

_WARNING = LOG_LEVELS.index(logging.WARNING)
_OWNS_PYTHON = hasattr(sys, "started_by_epkit")
"""Then nobody else sets up logs, or reads warnings."""

_logger = logging.getLogger("epkit")
_sinks: list[Sink] = []
_lock = threading.RLock()


class Sink(logging.Handler):
    """Gives records to a logging function, until it is closed."""

    def __init__(self, write: Callback, severity: int, log_id: str) -> None:
        super().__init__(_level_of(severity))
        self._write: Callback | None = write
        self._log_id = log_id
        with _lock:
            _sinks.append(self)
            _logger.addHandler(self)
            _follow_sinks()

    def emit(self, record: logging.LogRecord) -> None:
        if self._write is not None:
            severity = severity_of(record.levelno)
            place = f"{record.filename}:{record.lineno} {record.funcName}"
            self._write(severity, record.name, self._log_id, place, self.format(record))

    def close(self) -> None:
        self.acquire()  # Waits for a call of the function on another thread.
        self._write = None
        self.release()
        with _lock:
            if self in _sinks:
                _sinks.remove(self)
            _logger.removeHandler(self)
            _follow_sinks()
        super().close()


class Environment:
    """As in onnxruntime, those that live at one time share the first one's log.

    In a program that is written in Python, logs and warnings otherwise stay as it has set them up.
    """

    _sink: Sink | None = None
    _count = 0

    def __init__(self, severity: int, log_id: str, function: int, parameter: int) -> None:
        _level_of(severity)
        write = callback(LOG_FUNCTION, function, parameter)
        if _OWNS_PYTHON:
            write = write or _print
        with _lock:
            if write is not None and Environment._sink is None:
                Environment._sink = Sink(write, severity, log_id)
            Environment._count += 1

    def set_severity(self, severity: int) -> None:
        level = _level_of(severity)
        with _lock:
            if self._sink is not None:
                self._sink.setLevel(level)
                _follow_sinks()

    def close(self) -> None:
        with _lock:
            Environment._count -= 1
            if Environment._count:
                return
            sink, Environment._sink = Environment._sink, None
        if sink is not None:
            sink.close()


def session_sink(write: Callback | None, severity: int, log_id: str) -> Sink | None:
    return write and Sink(write, _WARNING if severity == -1 else severity, log_id)


def _level_of(severity: int) -> int:
    if not 0 <= severity < len(LOG_LEVELS):
        raise InvalidOption(f"a log's severity is from 0 to {len(LOG_LEVELS) - 1}, not {severity}")
    return LOG_LEVELS[severity]


def _follow_sinks() -> None:
    if _OWNS_PYTHON:
        _logger.setLevel(min((sink.level for sink in _sinks), default=logging.NOTSET))


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Whatever the severity that the program asked for, since no fallback may be silent."""
    text = f"{category.__name__}: {message}"
    record = logging.LogRecord("epkit", logging.WARNING, "warnings", 0, text, None, None, "warn")
    for sink in _sinks.copy():
        sink.handle(record)
    if not _sinks:
        _print(_WARNING, record.name, "", "", text)


def _print(severity: int, category: str, log_id: str, place: str, message: str) -> None:
    print(f"[{logging.getLevelName(LOG_LEVELS[severity])} {category}] {message}", file=sys.stderr)


def _close_all() -> None:
    """Python's threads go on while the program destroys what its logging function needs."""
    for sink in _sinks.copy():
        sink.close()


at_exit(_close_all)
if _OWNS_PYTHON:
    warnings.simplefilter("always", FallbackWarning, append=True)
    warnings.showwarning = _show_warning
