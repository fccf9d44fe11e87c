"""Background threads that step aside for `fork`."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable

from epkit._events.logs import core_logger
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption

READ_INTERVAL = 0.2
"""Seconds between two reads of a queue that is in no danger of filling up."""

_FORK_PATIENCE = 0.5
_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"

_workers: set[Worker] = set()


class Worker:
    """Calls `step` again and again on a daemon thread, and `finish` once after `stop`.

    The thread ends before a fork and starts again after it, so that the child inherits no lock in
    mid-use and Python has no cause to warn. It starts in the child only if `inherited`.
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
                core_logger.exception("The thread %r failed and has stopped.", self._name)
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
                core_logger.warning("The thread %r cannot start: %s.", self._name, error)
            else:
                self._thread = thread


def pause_for_fork() -> None:
    _forget_fork_warning_filter()
    deadline = time.monotonic() + _FORK_PATIENCE
    for thread in [worker._pause() for worker in list(_workers)]:
        if thread is None or thread is threading.current_thread():
            continue
        thread.join(max(deadline - time.monotonic(), 0))
        # Python counts the kernel's threads, and those outlive `join` by a moment.
        task = f"/proc/self/task/{thread.native_id}"
        while os.path.exists(task) and time.monotonic() < deadline:
            time.sleep(1e-4)


def resume_in_parent() -> None:
    if _workers and sys.version_info >= (3, 13) and _is_single_threaded():
        # Some versions count threads only after this hook, and would blame the fork for the ones
        # started below. The filter holds for this fork alone, which had no thread to warn about.
        warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)
    for worker in list(_workers):
        worker._resume()


def resume_in_child() -> None:
    for worker in list(_workers):
        worker._thread = None
        if worker._inherited:
            worker._resume()
        else:
            worker._stopped = True
            _workers.discard(worker)


def _is_single_threaded() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return threading.active_count() == 1


def _forget_fork_warning_filter() -> None:
    for entry in list(warnings.filters):
        if getattr(entry[1], "pattern", None) == _FORK_WARNING:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
