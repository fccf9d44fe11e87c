"""Forcing two runs to interleave inside a provider's Python code.

While one run is paused, what the other does is the kit's choice, not the scheduler's.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeAlias

from epkit_tools.conformance._pauses import Place, pausing, watching

Run: TypeAlias = Callable[[], object]

_VISITS = 2
"""How often a place is tried for one purpose, so the time follows the code's size."""
_PATIENCE = 2.0
"""The seconds after which the other run is taken to be waiting for a lock of the provider's."""
_PATIENCE_WITH_LOCKS = 0.02


class Interleaver:
    """Runs pairs of functions on two threads. An exception in either is raised."""

    def __init__(self) -> None:
        self._visits: Counter[tuple[str, Place]] = Counter()
        self._patience = _PATIENCE

    def interrupt(self, run: Run, intruder: Run, purpose: str) -> None:
        """At each pause of `run`, do all of `intruder`."""
        intrusions: list[Future[object]] = []

        def pause(place: Place) -> None:
            if self._visits[purpose, place] < _VISITS and (not intrusions or intrusions[-1].done()):
                self._visits[purpose, place] += 1
                intrusions.append(pool.submit(intruder))
                if wait(intrusions[-1:], self._patience).not_done:
                    self._patience = _PATIENCE_WITH_LOCKS

        with watching(), ThreadPoolExecutor(2) as pool:
            pool.submit(pausing(pause)(run)).result()
        for intrusion in intrusions:
            intrusion.result()

    def in_step(self, first: Run, second: Run) -> None:
        """At each pause, wait until the other run has come to its own."""
        barrier = threading.Barrier(2, timeout=self._patience)

        def keeping_step(run: Run) -> Counter[tuple[str, Place]]:
            visits = self._visits.copy()

            def pause(place: Place) -> None:
                visits["in step", place] += 1
                if visits["in step", place] <= _VISITS:
                    with contextlib.suppress(threading.BrokenBarrierError):
                        barrier.wait()

            try:
                with pausing(pause):
                    run()
            finally:
                barrier.abort()
            return visits

        with watching(), ThreadPoolExecutor(2) as pool:
            self._visits, _ = pool.map(keeping_step, (first, second))
