"""Keeping within the NPU's room for contexts, of which each partition and shape needs one.

The graphs that have been idle longest are unloaded, and restored from their binaries when a run
needs them again.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

from epkit_qnn import _native
from epkit_qnn._log import logger

RESTARTED = (1007, 1011)
"""QNN's statuses for a restart of the NPU: it has come back, or not yet."""

_NO_MEMORY = 1002


class Context:
    """One compiled graph. Its lock is reentrant, since a garbage collection may close it."""

    def __init__(self, pool: Contexts, limit: int, binary: memoryview | None = None) -> None:
        self.last_use = 0
        self._pool = pool
        self._limit = limit
        self._binary = binary
        self._graph: _native.Graph | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def loaded(self, make: Callable[[], _native.Graph]) -> Iterator[_native.Graph]:
        """The graph, which `make` puts on the NPU if it is not there. It stays for the block."""
        with self._lock:
            if self._graph is None:
                self._graph = self._pool.admit(self, make, self._limit)
            self.last_use = next(self._pool.clock)
            yield self._graph

    def binary(self) -> memoryview:
        """QNN saves only a graph that it has compiled, so a restored one keeps its bytes."""
        with self._lock:
            if self._binary is not None:
                return self._binary
            if self._graph is None:
                raise _native.Failure("the graph is closed", 0)
            return memoryview(self._graph.binary())

    def unload_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._graph is not None:
                    self._binary = self.binary()
                    self.free()
            finally:
                self._lock.release()

    def free(self) -> None:
        with self._lock:
            graph, self._graph = self._graph, None
            if graph is not None:
                graph.close()
            self._pool.loaded.discard(self)


class Contexts:
    """The contexts that one device has loaded, for all sessions.

    Args:
        has_little_room: A lack of memory may be the fault of the other contexts. The simulator
            reports one only for graphs that it cannot compile.
    """

    def __init__(self, *, has_little_room: bool) -> None:
        self.loaded: set[Context] = set()
        self.clock = itertools.count(1)
        self._has_little_room = has_little_room
        self._is_closed = False
        self._has_warned = False
        self._lock = threading.Lock()

    def admit(
        self, context: Context, make: Callable[[], _native.Graph], limit: int
    ) -> _native.Graph:
        with self._lock:
            if self._is_closed:
                raise _native.Failure("the device is closed", RESTARTED[0])
            self._keep_at_most(limit - 1, f"`max_contexts` is {limit}")
            try:
                graph = make()
            except _native.Failure as failure:
                if failure.args[1] != _NO_MEMORY or not (self._has_little_room and self.loaded):
                    raise
                self._keep_at_most(0, "QNN reports a lack of memory")
                graph = make()
            self.loaded.add(context)
            return graph

    def close(self) -> None:
        """Free all, each as soon as its run has ended."""
        with self._lock:
            self._is_closed = True
        for context in self.loaded.copy():
            context.free()

    def _keep_at_most(self, count: int, reason: str) -> None:
        if len(self.loaded) > count and not self._has_warned:
            self._has_warned = True
            logger.warning("%s, so idle graphs are unloaded, and reloaded by their runs", reason)
        for context in sorted(self.loaded.copy(), key=lambda each: each.last_use):
            if len(self.loaded) <= count:
                break
            context.unload_if_idle()
