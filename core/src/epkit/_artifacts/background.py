"""Hashing on a second thread, while the first one loads a model or writes a file."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from epkit_graph.support.interruptions import ignoring

_T = TypeVar("_T")

_MIN_BYTES = 1 << 20
"""Fewer are hashed in about the time that a thread takes to start."""


class Background(Generic[_T]):
    """Starts `work`, which goes through `size` bytes and releases the GIL meanwhile.

    If it is too little for a thread, or has failed there, `result` does it, and raises its error.
    """

    def __init__(self, work: Callable[[], _T], size: int) -> None:
        self._work = work
        self._results: list[_T] = []
        self._thread: threading.Thread | None = None
        if size >= _MIN_BYTES:
            self._thread = threading.Thread(target=self._attempt, name="epkit-hashing", daemon=True)
            with ignoring(RuntimeError):  # The process is at its limit of threads, or is exiting.
                self._thread.start()

    def wait(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()

    def result(self) -> _T:
        self.wait()
        return self._results[0] if self._results else self._work()

    def _attempt(self) -> None:
        with contextlib.suppress(Exception):
            self._results.append(self._work())
