"""QNN's messages, on their way to the provider's logger."""

from __future__ import annotations

import logging
import re

from epkit.sdk import get_logger
from epkit_qnn import _native

_QNN_ERROR, _QNN_WARNING, _QNN_VERBOSE = 1, 2, 4
# QNN reports errors and warnings for graphs that work, so they are logged as information. What
# really fails becomes an exception or a refusal.
_LEVELS = {_QNN_ERROR: logging.INFO, _QNN_WARNING: logging.INFO}
_DECORATION = re.compile(r"^\s*(<[A-Z]>|\[ *[A-Z]+ *\])?\s*")
_HARMLESS = "GraphHtpSettings option"

logger = get_logger("qnn")


def qnn_level_for(level: int) -> int:
    """QNN's errors are always taken, to explain failures with."""
    if level > logging.INFO:
        return _QNN_ERROR
    return _QNN_WARNING if level > logging.DEBUG else _QNN_VERBOSE


def forward_messages() -> list[str]:
    """Returns the errors among them."""
    errors = []
    for level, message in _native.take_messages():
        text = _DECORATION.sub("", message).rstrip()
        logger.log(_LEVELS.get(level, logging.DEBUG), "%s", text)
        if level == _QNN_ERROR and _HARMLESS not in text:
            errors.append(" ".join(text.split())[:200])
    return errors


def explain(failure: _native.Failure) -> str:
    """The failure, and its causes in QNN's own words."""
    return "; ".join([failure.args[0], *list(dict.fromkeys(forward_messages()))[:2]])
