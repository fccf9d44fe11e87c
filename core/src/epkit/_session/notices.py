"""Warning of fallbacks: one warning for each event, and none twice."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Hashable, Iterable
from types import FrameType

from epkit._events import SessionDiagnostics
from epkit._planning.placement import Fallback, describe_fallbacks
from epkit.errors import FallbackWarning

_OWN_PACKAGES = ("epkit.", "epkit_graph.")


class Notices:
    def __init__(self, diagnostics: SessionDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._given: dict[Hashable, object] = {}

    def warn(self, fallbacks: Iterable[Fallback]) -> None:
        """One warning for all that is news. Each failover is, and has an event of its own."""
        news = [each for each in fallbacks if each.kind == "failover" or self._is_new(each)]
        for fallback in news:
            if fallback.kind != "failover":
                self._diagnostics.fallback(str(fallback))
        if news:
            warn_user(describe_fallbacks(news), FallbackWarning)

    def _is_new(self, fallback: Fallback) -> bool:
        """Causes name shapes and counts, so going by them would warn for every new shape."""
        token = object()
        return self._given.setdefault((fallback.kind, fallback.provider), token) is token


def warn_user(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=_caller_level())


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside epkit, for the function that asks."""
    level = 1
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
        frame, level = frame.f_back, level + 1
    return level
