"""Locks and cached properties that are safe across a fork."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from epkit_platform import after_fork

_T = TypeVar("_T")


class Lock:
    """A reentrant lock. If another thread holds it during a fork, it is released in the child."""

    __slots__ = ("__weakref__", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _reset(self) -> None:
        if self._lock.acquire(blocking=False):  # It is free, or held by the thread that forked.
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: set[weakref.ref[Lock]] = set()
"""Not a `WeakSet`, whose callback is Python code and would swallow a signal handler's exception."""


def _reset_locks() -> None:
    for reference in _locks.copy():
        if (lock := reference()) is not None:
            lock._reset()


after_fork(_reset_locks)


class cached_property(Generic[_T]):
    """`functools.cached_property` without its lock, which a fork can leave held in Python 3.11."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
