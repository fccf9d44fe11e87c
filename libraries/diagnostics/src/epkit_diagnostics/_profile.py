"""One recording of one session, or of all of them."""

from __future__ import annotations

import json
import logging
import os
import weakref
from collections.abc import Sequence
from typing import Self

from epkit._events.bus import Event, Interest, Subscription
from epkit._events.logs import core_logger
from epkit._events.reader import Reader
from epkit._writing import is_among
from epkit.errors import InvalidOption, ProfileError
from epkit.sdk import ProfileLevel
from epkit_diagnostics._summary import Summary, summarize
from epkit_diagnostics._trace_file import TraceFile, read_trace, save_trace, unwritable
from epkit_diagnostics._trace_format import TraceEvent, TraceFormatter
from epkit_graph.support.concurrency import after_fork

MEMORY_LIMIT = 64 << 20
"""The most bytes of events that a profile without a file keeps."""

_recording: weakref.WeakSet[Profile] = weakref.WeakSet()


class Profile:
    """A recording in progress, or finished. Made by `InferenceSession.profile`.

    It ends with its `with` block, with `end()`, or with the session. It can be read at any time.

    Attributes:
        path: The file that events are streamed to; `None` if they are kept in memory.
        start_ns: The trace's time zero, on the clock of `time.monotonic_ns()`.
    """

    def __init__(
        self,
        session: int | None,
        path: str | os.PathLike[str] | None,
        level: ProfileLevel,
        first: Sequence[Event] = (),
        inputs: Sequence[str] = (),
    ) -> None:
        """`inputs` are the session's files, which no trace may replace."""
        if level not in (ProfileLevel.RUNS, ProfileLevel.KERNELS):
            raise InvalidOption(f"A profile's level is RUNS (1) or KERNELS (2), not {level!r}.")
        self.path = None if path is None else os.path.abspath(path)
        self._inputs = inputs
        self._formatter = TraceFormatter()
        self.start_ns = self._formatter.start_ns
        self._lines: list[str] = []
        self._size = 0
        self._overflow = 0
        self._file: TraceFile | None = None
        self._error: ProfileError | None = None
        self._ended = False
        interest = Interest(log_level=logging.WARNING, profile=level)
        self._reader = Reader(
            "epkit-profile",
            Subscription(interest, session=session),
            deliver=self._deliver,
            finish=self._close_file,
        )
        if self.path is not None:
            try:
                self._spare_inputs(self.path)
                self._file = TraceFile(self.path)
            except ProfileError as error:
                self._fail(error)
        self._store([self._formatter.header(), *self._formatter.lines(first)])
        _recording.add(self)
        if self._error is None:
            self._reader.start()

    @property
    def events(self) -> list[TraceEvent]:
        """The Chrome trace events so far, in order of completion."""
        self._reader.flush()
        if self.path is not None:
            return list(read_trace(self.path))
        return [json.loads(line) for line in self._kept_lines()]

    @property
    def dropped(self) -> int:
        """How many events were lost, because they came too fast or exceeded the memory limit."""
        self._reader.flush()
        return self._formatter.dropped + self._overflow

    def summary(self, *, skip_runs: int = 0) -> Summary:
        """Time by provider and by operator, leaving out the first `skip_runs` runs."""
        self._reader.flush()
        if self.path is not None:
            return summarize(read_trace(self.path), skip_runs=skip_runs)
        return summarize(map(json.loads, self._kept_lines()), skip_runs=skip_runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the events so far as a trace file."""
        self._spare_inputs(path)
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

    def _spare_inputs(self, path: str | os.PathLike[str]) -> None:
        if is_among(path, self._inputs):
            raise unwritable(path, "it is one of the session's inputs")

    def _stop(self, timeout: float | None) -> None:
        self._reader.close(timeout)
        self._ended = True

    def _deliver(self, batch: Sequence[Event]) -> None:
        self._store(self._formatter.lines(batch))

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
                self._reader.close(0)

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
        """Log at once, since there may never be a call to raise from."""
        self._error = error
        self._abandon_file()
        core_logger.error("%s", error)

    def _abandon_file(self) -> None:
        if self._file is not None:
            self._file.abandon()
            self._file = None


def _reset_in_child() -> None:
    """Leave the parent's recordings, and their files, to the parent."""
    for profile in list(_recording):
        profile._abandon_file()
        profile._error = None
        profile._ended = True


after_fork(_reset_in_child)
