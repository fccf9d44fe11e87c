"""The queue behind `run_async`."""

from __future__ import annotations

import collections
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

from epkit_graph.support.concurrency import Lock
from epkit_platform import after_fork, usable_processors

Job: TypeAlias = Callable[[], None]

MIN_THREADS = 2
MAX_THREADS = 8
"""More would not help: each run takes its own memory, and a large run uses all the cores."""


class Pool:
    """Starts jobs in order, on a few threads that end when the queue is empty.

    So nothing has to be shut down, and an idle pool is no obstacle to a fork or to the exit.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._queue: collections.deque[Job] = collections.deque()
        self._workers: set[threading.Thread] = set()
        _pools.add(self)

    def submit(self, job: Job) -> None:
        """Raises `RuntimeError` if there is no thread for the job, and none can be started."""
        with self._lock:
            # A job that submits another may then wait for it, so its thread stops counting.
            self._workers.discard(threading.current_thread())
            self._queue.append(job)
            if len(self._workers) >= _size():
                return
            worker = threading.Thread(target=self._work, name="epkit-run")
            try:
                worker.start()
            except RuntimeError:
                if not self._workers:
                    self._queue.pop()
                    raise
            else:
                self._workers.add(worker)

    def _work(self) -> None:
        while (job := self._take()) is not None:
            try:
                job()
            except BaseException:  # Report it as uncaught, but keep the thread for other jobs.
                thread = threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), thread)))

    def _take(self) -> Job | None:
        worker = threading.current_thread()
        with self._lock:
            self._workers.discard(worker)
            if not self._queue or len(self._workers) >= _size():
                return None
            self._workers.add(worker)
            return self._queue.popleft()


def _size() -> int:
    return min(max(usable_processors(), MIN_THREADS), MAX_THREADS)


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _leave_jobs_to_parent() -> None:
    for pool in _pools:
        pool._queue.clear()
        pool._workers.clear()


after_fork(_leave_jobs_to_parent)
