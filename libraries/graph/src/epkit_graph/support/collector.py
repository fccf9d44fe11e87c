"""Keeping Python's garbage collector from walking a growing graph again and again.

Compiling makes millions of objects and no garbage that only a full collection could find. Those
collections took a third of the time for a model of 50,000 nodes. Young objects, other threads'
too, are collected as usual meanwhile.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from epkit_graph.support.concurrency import Lock, after_fork

_NEVER = 1 << 30

_lock = Lock()
_holders: set[object] = set()
_usual = 0


@contextlib.contextmanager
def full_collections_postponed() -> Iterator[None]:
    global _usual
    holder = object()
    with _lock:
        young, middle, oldest = gc.get_threshold()
        if oldest != _NEVER:
            _usual = oldest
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
    if oldest == _NEVER:  # Else the program has chosen another meanwhile.
        gc.set_threshold(young, middle, _usual)


after_fork(_resume)
