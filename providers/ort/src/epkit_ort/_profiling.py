"""onnxruntime's profile as spans on epkit's clock.

Its profiler starts only with a session, and gives its events only when it is stopped for good.
So a recording covers many runs, and each run's spans are delivered when the recording ends.
"""

from __future__ import annotations

import atexit
import bisect
import json
import os
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from epkit import sdk
from epkit_ort._assignment import Assignment
from epkit_ort._logs import logger

MAX_KERNELS = 20_000
"""A recording ends after about this many kernels, so that they fit in a listener's queue."""

_KERNEL_SUFFIX = "_kernel_time"
_ELEMENT_TYPES = {str(dtype): int(dtype) for dtype in sdk.DataType}


class _Run(NamedTuple):
    start_ns: int
    end_ns: int
    thread: int
    spans: Future[Sequence[sdk.Span]]


class Recording:
    """One stretch of onnxruntime's profiler.

    Attributes:
        prefix: For the session to write its file to.
        is_finished: The session goes on working, but records no more.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="epkit-ort-", ignore_cleanup_errors=True)
        self.prefix = os.path.join(self._folder.name, "profile")
        self.is_finished = False
        self._runs: list[_Run] = []
        self._lock = threading.RLock()

    def start(self, session: Any, assignment: Assignment) -> None:
        self._source: tuple[Any, Assignment] | None = session, assignment
        atexit.register(self.finish)  # Or the folder would be removed first.
        self._max_runs = MAX_KERNELS // max(1, assignment.kernel_count)
        # onnxruntime counts from a reading of C++'s finest clock, which differs between systems.
        origin = session.get_profiling_start_time_ns
        clock = min(time.time_ns, time.perf_counter_ns, key=lambda each: abs(each() - origin))
        self._origin_ns = origin - min(clock() - time.perf_counter_ns() for _ in range(3))

    def add_run(self, context: sdk.RunContext, start_ns: int) -> None:
        """Call this on the run's own thread, as soon as the run has ended."""
        run = _Run(start_ns, time.perf_counter_ns(), threading.get_native_id(), Future())
        with self._lock:
            if self.is_finished:
                return
            self._runs.append(run)
            context.record_later(run.spans, self.finish)
            is_full = len(self._runs) >= self._max_runs
        if is_full:
            self.finish()

    def finish(self) -> None:
        with self._lock:  # Whoever calls this must find the spans delivered when it returns.
            source, runs = self._source, self._runs
            self.is_finished, self._source, self._runs = True, None, []
            if source is None:
                return
            atexit.unregister(self.finish)
            session, assignment = source
            for run, spans in zip(runs, self._share(_stop(session), runs, assignment), strict=True):
                run.spans.set_result(spans)
            self._folder.cleanup()

    def _share(
        self, events: Sequence[Any], runs: Sequence[_Run], assignment: Assignment
    ) -> list[list[sdk.Span]]:
        """Each run's spans. Events name no run, so their times and threads must tell."""
        kernels = sorted((e for e in events if e["cat"] != "Session"), key=lambda e: e["ts"])
        starts = [self._origin_ns + 1000 * event["ts"] for event in kernels]
        callers = {event["tid"] for event in events if event["name"] == "model_run"}
        taken: set[int] = set()
        shares = []
        for run in runs:
            first, last = (bisect.bisect(starts, each) for each in (run.start_ns, run.end_ns))
            own = [
                index
                for index in range(first, last)
                if index not in taken
                and (kernels[index]["tid"] == run.thread or kernels[index]["tid"] not in callers)
            ]
            taken.update(own)
            shares.append([_span(kernels[index], starts[index], assignment) for index in own])
        return shares


def _stop(session: Any) -> Sequence[Any]:
    try:
        with open(session.end_profiling(), encoding="utf-8", errors="replace") as file:
            events: Sequence[Any] = json.load(file, strict=False)
    except (OSError, ValueError) as error:
        sdk.reraise_interruption()
        logger.warning("onnxruntime's profile cannot be read, so its kernels are lost: %s", error)
        return ()
    return events


def _span(event: Mapping[str, Any], start_ns: int, assignment: Assignment) -> sdk.Span:
    arguments = event.get("args", {})
    kernel, provider = event["name"].removesuffix(_KERNEL_SUFFIX), arguments.get("provider")
    is_node = event["cat"] == "Node"
    return sdk.Span(
        arguments.get("op_name", kernel) if is_node else kernel,
        start_ns,
        1000 * event["dur"],
        nodes=assignment.nodes_of_kernel(kernel, provider) if is_node else (),
        inputs=_tensors(arguments.get("input_type_shape", ())),
        outputs=_tensors(arguments.get("output_type_shape", ())),
        details={"kernel": kernel, "runs_on": provider} if is_node else arguments,
    )


def _tensors(described: Sequence[Mapping[str, Sequence[int]]]) -> list[tuple[int, Sequence[int]]]:
    pairs = (pair for each in described for pair in each.items())
    return [(_ELEMENT_TYPES[name], shape) for name, shape in pairs if name in _ELEMENT_TYPES]
