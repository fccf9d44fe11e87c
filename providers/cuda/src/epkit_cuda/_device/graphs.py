"""Replaying launches as CUDA graphs.

A graph has fixed addresses. The pool gives identical runs the same blocks, so we keep a graph for
each set of addresses that repeats, and never copy a tensor to where a graph expects it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from cuda.bindings import driver

from epkit_cuda._device.gpu import Gpu, call
from epkit_cuda._device.workspace import Lane
from epkit_toolkit import when_collected

_MAX_REMEMBERED = 16


class _Graph:
    def __init__(self, gpu: Gpu, stream: Any, enqueue: Callable[[Any], None]) -> None:
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with gpu.postponing_releases():
            call(driver.cuStreamBeginCapture, stream, mode)
            try:
                enqueue(stream)
            finally:
                recording = call(driver.cuStreamEndCapture, stream)
                gpu.release(driver.cuGraphDestroy, recording)
            self.handle = call(driver.cuGraphInstantiate, recording, 0)
        when_collected(self, gpu.release, driver.cuGraphExecDestroy, self.handle)


class Replays:
    """The graphs of one sequence of launches."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._seen: OrderedDict[Hashable, _Graph | None] = OrderedDict()
        self._lock = threading.Lock()

    def launch(self, addresses: Hashable, lane: Lane, enqueue: Callable[[Any], None]) -> None:
        """Queue what `enqueue` would put on a stream, as a graph once `addresses` repeat.

        `addresses` must include one that belongs to the lane, so that no two lanes share a graph.
        """
        with self._lock:
            is_known = addresses in self._seen
            graph = self._seen[addresses] = self._seen.pop(addresses, None)
            if len(self._seen) > _MAX_REMEMBERED:
                self._seen.popitem(last=False)
        if not is_known:
            enqueue(lane.stream)
            return
        if graph is None:
            # Never on the user's stream, where other threads' work would be captured too.
            graph = _Graph(self._gpu, lane.own_stream, enqueue)
            with self._lock:
                self._seen[addresses] = graph
        call(driver.cuGraphLaunch, graph.handle, lane.stream)
