"""Timing a function that may take microseconds or minutes."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epkit_tools import _terminal

_WARM_UP_SHARE = 0.1
_FEWEST_RUNS = 3
_TURN_SECONDS = 0.2
_SETTLING_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 1.0
_IDLE_SHARE = 0.1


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
        return _timing(first, _repeat(function, seconds, fewest=_FEWEST_RUNS))


def measure_in_turns(functions: Sequence[Callable[[], object]], seconds: float) -> list[Timing]:
    """Give each function `seconds`, in turns, so that changes in the machine's load hit them alike.

    A runtime's threads spin for a while after a run, which would slow the other one. So each turn
    waits for them, and then wakes its own threads and caches with runs that are not counted.
    """
    firsts = []
    for function in functions:
        _wait_until_idle()
        firsts.append(_time_once(function))
    times: list[list[float]] = [[] for _ in functions]
    turn = min(_TURN_SECONDS, seconds / _FEWEST_RUNS)
    turns, spent = 0, 0.0
    with _terminal.progress("Timing"):
        while turns < _FEWEST_RUNS or spent < seconds * len(functions):
            for function, own in zip(functions, times, strict=True):
                _wait_until_idle()
                _repeat(function, turn * _WARM_UP_SHARE, fewest=1)
                start = time.perf_counter()
                own += _repeat(function, turn, fewest=1)
                spent += time.perf_counter() - start
            turns += 1
    return list(map(_timing, firsts, times))


def _wait_until_idle() -> None:
    deadline = time.perf_counter() + _LONGEST_WAIT_SECONDS
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_SETTLING_SECONDS)
        if time.process_time() - used < _SETTLING_SECONDS * _IDLE_SHARE:
            return
    warnings.warn("threads keep running between turns, and may slow the other side", stacklevel=1)


def _timing(first: float, times: list[float]) -> Timing:
    times = sorted(times)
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
