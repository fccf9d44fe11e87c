"""Telling the user of each fallback, once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from epkit._events import SessionDiagnostics
from epkit._planning.placement import Fallback, describe_fallbacks
from epkit._warnings import warn_user
from epkit.errors import FallbackWarning


class FallbackWarnings:
    """Remembers which fallbacks the user has been warned about."""

    def __init__(self, diagnostics: SessionDiagnostics) -> None:
        self._diagnostics = diagnostics
        self._given: dict[Hashable, object] = {}

    def warn(self, fallbacks: Iterable[Fallback]) -> None:
        """Give one warning for all the new fallbacks. A failover always counts as new."""
        new = [each for each in fallbacks if each.kind == "failover" or self._is_new(each)]
        for fallback in new:
            if fallback.kind != "failover":  # The engine publishes an event for those.
                self._diagnostics.fallback(str(fallback))
        if new:
            warn_user(describe_fallbacks(new), FallbackWarning)

    def _is_new(self, fallback: Fallback) -> bool:
        """The cause is not compared: it names shapes, so every new shape would give a warning."""
        token = object()
        return self._given.setdefault((fallback.kind, fallback.provider), token) is token
