"""Background threads that stop before a `fork` and start again after it."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable

from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption
from epkit_platform import after_fork, around_fork, thread_ids

POLL_INTERVAL = 0.2
"""Seconds between two rounds of a worker that nothing wakes sooner."""

_FORK_TIMEOUT = 0.5
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"

_logger = logging.getLogger("epkit")
_workers: set[Worker] = set()


class Worker:
    """Calls `step` repeatedly on a daemon thread, and `finish` once after `stop`.

    `wake` must make a blocked `step` return. The thread ends before a fork and starts again after
    it. The child thus inherits no held lock, and Python does not warn that a process with threads
    has forked. The thread also starts in the child if `inherited` is true.
    """

    def __init__(
        self,
        name: str,
        *,
        step: Callable[[], None],
        wake: Callable[[], None],
        finish: Callable[[], None],
        inherited: bool = False,
    ) -> None:
        self._name = name
        self._step = step
        self._wake = wake
        self._finish = finish
        self._inherited = inherited
        self._lock = Lock()
        self._thread: threading.Thread | None = None
        self._paused = False
        self._stopped = False

    def start(self) -> None:
        _workers.add(self)
        self._resume()

    def stop(self, timeout: float | None) -> None:
        """Wait for the current step and for `finish`. Safe in a finalizer, on any thread."""
        _workers.discard(self)
        with self._lock:
            already_stopped, self._stopped = self._stopped, True
            thread = self._thread
        if thread is None:
            if not already_stopped:
                self._finish()
            return
        self._wake()
        if thread is not threading.current_thread():
            thread.join(timeout)

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._stopped:
                    break
                if self._paused:
                    self._thread = None
                    return
            try:
                self._step()
            except Exception:
                _logger.exception("The thread %r failed and has stopped.", self._name)
                self.stop(None)
        self._finish()

    def _pause(self) -> threading.Thread | None:
        with self._lock:
            self._paused = True
            thread = self._thread
        self._wake()
        return thread

    def _resume(self) -> None:
        with self._lock:
            self._paused = False
            if self._thread is not None or self._stopped:
                return
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                reraise_interruption()
                _logger.warning("The thread %r cannot start: %s.", self._name, error)
            else:
                self._thread = thread


class PeriodicWorker:
    """Calls `task` every `POLL_INTERVAL` on a `Worker`. After `stop`, calls `task` and `finish`."""

    def __init__(
        self,
        name: str,
        *,
        task: Callable[[], None],
        finish: Callable[[], None],
        inherited: bool = False,
    ) -> None:
        self._task = task
        self._finish = finish
        self._task_lock = Lock()
        # Released to wake the thread. Unlike setting an Event, that is safe in a finalizer.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._worker = Worker(
            name, step=self._step, wake=self.wake, finish=self._last_step, inherited=inherited
        )

    def start(self) -> None:
        self._worker.start()

    def stop(self, timeout: float | None) -> None:
        self._worker.stop(timeout)

    def wake(self) -> None:
        """Have the thread call `task` without waiting for the interval to end. Never blocks."""
        with contextlib.suppress(RuntimeError):  # It has been woken already.
            self._asleep.release()

    def run_now(self) -> None:
        """Call `task` on the calling thread, after any call that is in progress."""
        with self._task_lock:
            self._task()

    def _step(self) -> None:
        self._asleep.acquire(timeout=POLL_INTERVAL)
        self.run_now()

    def _last_step(self) -> None:
        self.run_now()
        self._finish()


def _pause_for_fork() -> None:
    _remove_fork_warning_filter()
    deadline = time.monotonic() + _FORK_TIMEOUT
    for thread in [worker._pause() for worker in list(_workers)]:
        if thread is None or thread is threading.current_thread():
            continue
        thread.join(max(deadline - time.monotonic(), 0))
        # Python counts the operating system's threads, and one exists for a moment after `join`.
        while thread.native_id in thread_ids() and time.monotonic() < deadline:
            time.sleep(1e-4)


def _resume_in_parent() -> None:
    if _workers and sys.version_info >= (3, 13) and len(thread_ids()) == 1:
        # Some versions count threads only after this hook, and would warn about those started
        # below. No later hook exists to start them from, so only a filter can prevent that. It is
        # added when there was no thread to warn about, and is removed before the next fork.
        warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
    for worker in list(_workers):
        worker._resume()


def _resume_in_child() -> None:
    for worker in list(_workers):
        worker._thread = None
        if worker._inherited:
            worker._resume()
        else:
            worker._stopped = True
            _workers.discard(worker)


def _remove_fork_warning_filter() -> None:
    for entry in list(warnings.filters):
        if getattr(entry[1], "pattern", None) == _FORK_WARNING:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]


around_fork(_pause_for_fork, _resume_in_parent)
after_fork(_resume_in_child)
