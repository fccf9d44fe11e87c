"""What a session records of its runs."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from epkit._planning.placement import Fallback, Placement, RefusalGroup
from epkit.sdk import RunContext
from epkit_graph.support.frozen import frozen


@frozen(slots=True)
class RunInfo:
    """One run that succeeded.

    Attributes:
        run_id: As in profiles.
        providers: Those that really computed something, in order of priority.
        fallbacks: The failovers that were in force, and the fallbacks of `specializations`.
        specializations: How the per-shape partitions were placed for this run's shapes.
    """

    run_id: int
    providers: tuple[str, ...]
    fallbacks: tuple[Fallback, ...]
    specializations: tuple[Placement, ...]

    @property
    def refusals(self) -> tuple[RefusalGroup, ...]:
        """What providers declined for this run's shapes, having claimed it in general."""
        return tuple(group for each in self.specializations for group in each.refusals)


@frozen(slots=True)
class ProviderStats:
    """A provider's share of a session's work.

    Attributes:
        runs: The successful runs in which it computed something.
        seconds: The time spent in its executables. Work that it only queued is not seen.
        failovers: How often its device failed and the work went elsewhere.
    """

    runs: int = 0
    seconds: float = 0.0
    failovers: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Counters:
    """Counted without a lock: under the GIL, no thread switch falls within `counters.runs += n`."""

    runs: int = 0
    nanoseconds: int = 0
    failovers: int = 0


Outcome: TypeAlias = tuple[tuple[str, ...], tuple[Fallback, ...], tuple[Placement, ...]]
"""The fields of `RunInfo` after the id. Runs store this, and the record is made on demand."""


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.context = RunContext()
        self.last_run: tuple[int, Outcome] | None = None


class Statistics:
    """A session's counts and last runs. It lives on through `set_providers`."""

    def __init__(self) -> None:
        self.counters: defaultdict[str, Counters] = defaultdict(Counters)
        self.thread = _PerThread()

    def last_run(self) -> RunInfo | None:
        last = self.thread.last_run
        return None if last is None else RunInfo(last[0], *last[1])

    def of(self, name: str) -> ProviderStats:
        counters = self.counters.get(name) or Counters()
        return ProviderStats(counters.runs, counters.nanoseconds / 1e9, counters.failovers)
