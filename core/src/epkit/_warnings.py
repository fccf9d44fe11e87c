"""Warnings that point at the user's own line of code."""

from __future__ import annotations

import inspect
import warnings

_OWN_PACKAGES = ("epkit.", "epkit_graph.")


def warn_user(message: str, category: type[Warning]) -> None:
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
