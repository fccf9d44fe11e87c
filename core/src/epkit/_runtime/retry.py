"""Trials on a thread that no request waits for, repeated ever more rarely while they fail."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

from epkit_graph.support.concurrency import Lock
from epkit_graph.support.exit import at_exit
from epkit_graph.support.interruptions import reraise_interruption

_TIMEOUT_AT_EXIT = 5.0

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

exiting = threading.Event()
"""Set when the process exits, so that a long trial can stop early."""


class Backoff:
    """When to try one thing, such as a provider whose device has failed.

    There is no timer: a run that finds a trial due starts it, so an idle session has no thread,
    and the trial uses inputs like those that are really coming in.
    """

    def __init__(self, first_delay: float, max_delay: float) -> None:
        self._first_delay = first_delay
        self._max_delay = max(first_delay, max_delay)
        self._delay: float | None = None
        self._due = 0.0
        self._recovered_at: float | None = None
        self._thread: threading.Thread | None = None
        self._lock = Lock()

    def failed(self) -> None:
        """A device that fails soon after it came back keeps its long delay, so it cannot flap."""
        now = time.monotonic()
        was_steady = self._recovered_at is not None and now - self._recovered_at > self._max_delay
        if self._delay is None or was_steady:
            self._delay = self._first_delay
        else:
            self._delay = min(2 * self._delay, self._max_delay)
        self._recovered_at = None
        self._due = now + self._delay

    def recovered(self) -> None:
        self._recovered_at = time.monotonic()

    def start_if_due(self, prepare: Callable[[], Callable[[], None]]) -> None:
        """Run the trial that `prepare` gives, unless it is too early or one is under way."""
        if time.monotonic() < self._due:
            return
        with self._lock:
            if self._thread is not None and self._thread.is_alive():
                return
            if time.monotonic() < self._due:  # A trial has just failed.
                return
            self._thread = threading.Thread(target=prepare(), name="epkit-retry", daemon=True)
            _threads.add(self._thread)
            try:
                self._thread.start()
            except RuntimeError:  # Out of threads, or shutting down.
                reraise_interruption()
                self.failed()

    def wait(self, timeout: float | None) -> None:
        """Wait for the trial that is under way, if any."""
        with self._lock:
            thread = self._thread
        if thread is not None and thread.is_alive():
            thread.join(timeout)


def _wait_for_trials() -> None:
    """Let trials finish their native code, but do not let a hung device delay the exit long."""
    exiting.set()
    deadline = time.monotonic() + _TIMEOUT_AT_EXIT
    for thread in list(_threads):
        if thread.is_alive():
            thread.join(max(0.0, deadline - time.monotonic()))


at_exit(_wait_for_trials)
