"""Timing work on a stream with CUDA events."""

from __future__ import annotations

import itertools
import time
from typing import Any, Self

from cuda.bindings import driver

from epkit_cuda._device.gpu import call
from epkit_cuda._device.workspace import Lane


class Stopwatch:
    """Start it on an idle stream: its first event then happens at once, at a known host time."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._events: list[Any] = []
        self._start_ns = 0

    def __enter__(self) -> Self:
        self._lane.wait()
        self._start_ns = time.perf_counter_ns()
        self.lap()
        return self

    def __exit__(self, *_: object) -> None:
        for event in self._events:
            driver.cuEventDestroy(event)

    def lap(self) -> None:
        self._events.append(call(driver.cuEventCreate, 0))
        call(driver.cuEventRecord, self._events[-1], self._lane.stream)

    def laps(self) -> list[tuple[int, int]]:
        """The start and the duration of each lap, in nanoseconds. Waits for the work."""
        self._lane.wait()
        offsets = (call(driver.cuEventElapsedTime, self._events[0], each) for each in self._events)
        times = [self._start_ns + round(milliseconds * 1e6) for milliseconds in offsets]
        return [(start, end - start) for start, end in itertools.pairwise(times)]
