"""One recording of one session, or of all of them."""

from __future__ import annotations

import json
import logging
import os
import weakref
from collections.abc import Sequence
from typing import Self

from epkit.errors import InvalidOption, ProfileError
from epkit.sdk import ProfileLevel
from epkit.sdk.events import EventQueue, Interest, ListenerControl, SessionState
from epkit_diagnostics._summary import Summary, summarize
from epkit_diagnostics._trace_file import TraceFile, read_trace, save_trace, unwritable
from epkit_diagnostics._trace_format import TraceEvent, TraceFormatter
from epkit_graph.support.files import is_among
from epkit_graph.support.workers import PeriodicWorker
from epkit_platform import after_fork

MEMORY_LIMIT = 64 << 20
"""The most bytes of events that a profile without a file keeps."""

_logger = logging.getLogger("epkit")
_recording: weakref.WeakSet[Profile] = weakref.WeakSet()


class Profile:
    """A recording in progress, or finished. Made by `InferenceSession.profile`.

    It ends with its `with` block, with `end()`, or with the session. It can be read at any time.

    Attributes:
        path: The file that events are streamed to; `None` if they are kept in memory.
        start_ns: The trace's time zero, on the clock of `time.perf_counter_ns()`.
    """

    def __init__(
        self,
        control: ListenerControl,
        session: int | None,
        path: str | os.PathLike[str] | None,
        level: ProfileLevel,
        inputs: Sequence[str],
    ) -> None:
        """`inputs` are the session's files, which a trace must not overwrite."""
        if level not in (ProfileLevel.RUNS, ProfileLevel.KERNELS):
            raise InvalidOption(f"A profile's level is RUNS (1) or KERNELS (2), not {level!r}.")
        self.path = None if path is None else os.path.abspath(path)
        self._inputs = inputs
        rundown = [] if session is None else control.rundown(session)
        first = [event for event in rundown if isinstance(event, SessionState)]
        self._formatter = TraceFormatter()
        self.start_ns = self._formatter.start_ns
        self._lines: list[str] = []
        self._size = 0
        self._overflow = 0
        self._file: TraceFile | None = None
        self._error: ProfileError | None = None
        self._ended = False
        self._queue: EventQueue | None = None
        self._worker = PeriodicWorker(
            "epkit-profile", task=self._read_queue, finish=self._close_file
        )
        if self.path is not None:
            try:
                self._refuse_input(self.path)
                self._file = TraceFile(self.path)
            except ProfileError as error:
                self._fail(error)
        self._store([self._formatter.header(), *self._formatter.lines(first)])
        _recording.add(self)
        if self._error is None:
            self._worker.start()
            interest = Interest(log_level=logging.WARNING, profile=level)
            self._queue = control.open_queue(interest, session=session, wake=self._worker.wake)

    @property
    def events(self) -> list[TraceEvent]:
        """The Chrome trace events so far, in order of completion."""
        self._worker.run_now()
        if self.path is not None:
            return list(read_trace(self.path))
        return [json.loads(line) for line in self._kept_lines()]

    @property
    def dropped(self) -> int:
        """How many events were lost, because they came too fast or exceeded the memory limit."""
        self._worker.run_now()
        return self._formatter.dropped + self._overflow

    def summary(self, *, skip_runs: int = 0) -> Summary:
        """Time by provider and by operator, leaving out the first `skip_runs` runs."""
        self._worker.run_now()
        if self.path is not None:
            return summarize(read_trace(self.path), skip_runs=skip_runs)
        return summarize(map(json.loads, self._kept_lines()), skip_runs=skip_runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events so far as a trace file."""
        self._refuse_input(path)
        events = self.events
        if self.path is None or not is_among(path, [self.path]):  # Else they are there already.
            save_trace(path, events)

    def end(self) -> None:
        """Stop recording. Raises `ProfileError`, once, if the file could not be written."""
        self._stop(None)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self.end()
        else:  # The block's own exception matters more, and a failure to write has been logged.
            self._stop(None)
            self._error = None

    def _refuse_input(self, path: str | os.PathLike[str]) -> None:
        if is_among(path, self._inputs):
            raise unwritable(path, "it is one of the session's inputs")

    def _stop(self, timeout: float | None) -> None:
        self._stop_reading(timeout)
        self._ended = True

    def _stop_reading(self, timeout: float | None) -> None:
        if self._queue is not None:
            self._queue.close()
        self._worker.stop(timeout)

    def _read_queue(self) -> None:
        if self._queue is not None:
            self._store(self._formatter.lines(self._queue.take()))

    def _store(self, lines: Sequence[str]) -> None:
        if self.path is None:
            for line in lines:
                self._size += len(line)
                if self._size <= MEMORY_LIMIT:
                    self._lines.append(line)
                else:
                    self._overflow += 1
        elif self._file is not None:
            try:
                self._file.write_lines(lines)
            except ProfileError as error:
                self._fail(error)
                self._stop_reading(0)

    def _kept_lines(self) -> list[str]:
        if not self._overflow:
            return self._lines.copy()
        return [*self._lines, self._formatter.dropped_line(self._overflow)]

    def _close_file(self) -> None:
        if self._file is not None:
            try:
                self._file.close()
            except ProfileError as error:
                self._fail(error)
            self._file = None

    def _fail(self, error: ProfileError) -> None:
        """Keep the error for `end()`, and log it now, since `end()` may never be called."""
        self._error = error
        self._abandon_file()
        _logger.error("%s", error)

    def _abandon_file(self) -> None:
        if self._file is not None:
            self._file.abandon()
            self._file = None


def _reset_in_child() -> None:
    """End the child's copies of the parent's profiles, without writing to their files."""
    for profile in list(_recording):
        profile._abandon_file()
        profile._error = None
        profile._ended = True


after_fork(_reset_in_child)
