"""onnxruntime's log, joined to the provider's."""

from __future__ import annotations

import logging
from typing import Any

from epkit import sdk

logger = sdk.get_logger("ort")

# By onnxruntime's severity. Its "info" has a line for each pass of each optimizer.
_LEVELS = (logging.DEBUG - 5, logging.DEBUG, logging.WARNING, logging.ERROR, logging.CRITICAL)

severity = _LEVELS.index(logging.WARNING)
"""The lowest that is wanted."""

run_options: Any = None
"""Shared by runs that cannot be cancelled. A session's severity is fixed, but a run's is not."""

_runtime: Any = None


def connect(runtime: Any) -> None:
    """Take over the log, of which onnxruntime has one for the whole process."""
    global _runtime
    if _runtime is not runtime:
        _runtime = runtime
        _apply()


def set_level(level: int) -> None:
    global severity
    severity = next((each for each, own in enumerate(_LEVELS) if own >= level), len(_LEVELS) - 1)
    if _runtime is not None:
        _apply()


def new_run_options() -> Any:
    options = _runtime.RunOptions()
    options.log_severity_level = severity
    return options


def _apply() -> None:
    global run_options
    run_options = new_run_options()
    if hasattr(_runtime, "set_default_logger_callback"):
        _runtime.set_default_logger_callback(_forward, severity)
    else:  # Earlier releases can only write to standard error.
        _runtime.set_default_logger_severity(severity)


def _forward(severity: int, category: str, session: str, location: str, message: str) -> None:
    logger.log(_LEVELS[severity], "%s", message.rstrip())
