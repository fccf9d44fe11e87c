"""The settings and records that all the parts of one session share."""

from __future__ import annotations

from dataclasses import dataclass, field

from epkit._artifacts.cache_folder import CacheFolder
from epkit._events import SessionDiagnostics
from epkit._planning.interface import Constraints
from epkit._runtime.statistics import Statistics
from epkit.sdk import Settings


@dataclass(eq=False, repr=False, kw_only=True)
class SessionContext:
    """Lasts as long as the session, also when `set_providers` replaces its engine.

    Attributes:
        settings: The options that providers see.
        constraints: The free dimensions and the places of nodes that the user has fixed.
        strict: Raise `FallbackError` instead of falling back.
        fails_over: Redo a run on the next providers when a device fails.
        seeks_fastest: The placement policy is "fastest".
        checks_providers: Apply the contract's rules to every call of an executable.
        cache: `None` if the compile cache is off.
    """

    settings: Settings
    constraints: Constraints
    strict: bool
    fails_over: bool
    seeks_fastest: bool
    checks_providers: bool
    max_specializations: int
    retry_delay: float
    max_retry_delay: float
    cache: CacheFolder | None
    diagnostics: SessionDiagnostics
    statistics: Statistics = field(default_factory=Statistics)
