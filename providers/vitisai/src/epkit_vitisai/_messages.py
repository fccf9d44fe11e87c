"""Forwards the glog messages of AMD's libraries to the provider's logger."""

from __future__ import annotations

import logging

from epkit.sdk import get_logger
from epkit_vitisai import _native

logger = get_logger("vitisai")

_LEVELS = (logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
"""Indexed by glog's severity."""


def set_level(level: int) -> None:
    _native.set_least_severity(sum(level > each for each in _LEVELS[:-1]))


def forward_messages() -> None:
    for severity, text in _native.take_messages():
        logger.log(_LEVELS[severity], "%s", text.decode(errors="replace"))
