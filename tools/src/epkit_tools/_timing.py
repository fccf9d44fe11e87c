"""Timing a function that may take microseconds or minutes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from epkit_tools import _terminal

_WARM_UP_SHARE = 0.1
_FEWEST_RUNS = 3


@dataclass(frozen=True)
class Timing:
    """All in seconds. The first run, which may compile, is kept out of the other figures."""

    runs: int
    first: float
    fastest: float
    median: float
    p90: float


def measure(function: Callable[[], object], seconds: float) -> Timing:
    first = _time_once(function)
    _repeat(function, seconds * _WARM_UP_SHARE, fewest=0)
    with _terminal.progress("Timing"):
        times = sorted(_repeat(function, seconds, fewest=_FEWEST_RUNS))
    p90 = times[len(times) * 9 // 10]
    return Timing(len(times), first, times[0], statistics.median(times), p90)


def _repeat(function: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < deadline:
        times.append(_time_once(function))
    return times


def _time_once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
