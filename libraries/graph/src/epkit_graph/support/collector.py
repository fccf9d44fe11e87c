"""Postponing Python's full garbage collections while a very large graph is loaded or planned.

That work allocates millions of long-lived objects. Each full collection walks them all and frees
nothing, which makes a graph of 50,000 nodes take 30% to 80% longer, and the time grow faster than
the graph. Python's only control over this is a threshold for the whole process. So it is raised
only for large graphs, and restored afterwards. Young objects are still collected meanwhile.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from epkit_graph.support.concurrency import Lock
from epkit_platform import after_fork

LARGE_GRAPH = 5_000
"""The number of nodes from which full collections are postponed."""

_NEVER = 1 << 30

_lock = Lock()
_holders: set[object] = set()
_original_threshold = 0


def full_collections_postponed_if_large(nodes: int) -> contextlib.AbstractContextManager[None]:
    """Postpone full collections for a large graph, and change nothing for any other."""
    return full_collections_postponed() if nodes >= LARGE_GRAPH else contextlib.nullcontext()


@contextlib.contextmanager
def full_collections_postponed() -> Iterator[None]:
    global _original_threshold
    holder = object()
    with _lock:
        young, middle, oldest = gc.get_threshold()
        if oldest != _NEVER:
            _original_threshold = oldest
        _holders.add(holder)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            _holders.discard(holder)
            if not _holders:
                _resume()


def _resume() -> None:
    _holders.clear()
    young, middle, oldest = gc.get_threshold()
    if oldest == _NEVER:  # Otherwise the program has set its own threshold meanwhile.
        gc.set_threshold(young, middle, _original_threshold)


after_fork(_resume)
