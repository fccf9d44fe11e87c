"""Locks that survive a fork."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


def after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in every forked child, where the platform has such a thing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


class Lock:
    """A reentrant lock that a forked child finds free, whichever other thread held it."""

    __slots__ = ("__weakref__", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(weakref.ref(self, _locks.discard))

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def _reset(self) -> None:
        if self._lock.acquire(blocking=False):  # Free, or held by the one thread that lives on.
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: set[weakref.ref[Lock]] = set()
"""No `WeakSet`: its callback is Python code, in which a signal handler's exception is lost."""


def _reset_locks() -> None:
    for reference in _locks.copy():
        if (lock := reference()) is not None:
            lock._reset()


after_fork(_reset_locks)


class cached_property(Generic[_T]):
    """Takes no lock. That of Python 3.11 has one for all instances, which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
