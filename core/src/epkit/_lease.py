"""Closing a resource that other threads may still be using."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from epkit_graph.support.lifetime import when_collected


class _Hold:
    """One user of a resource, for as long as anything refers to it."""


class Lease:
    """Calls `close` once, when the resource has been retired and its last user has left.

    A user writes `with lease as is_open:`, and may touch the resource only if `is_open`. Nobody
    waits and no lock is taken, because appending to a list and popping from it are atomic.
    """

    __slots__ = ("_close", "_hold", "_users", "retired")

    def __init__(self, close: Callable[[], None]) -> None:
        self.retired = False
        self._users: list[None] = []
        self._close = [close]
        self._hold: Callable[[], _Hold | None] = lambda: None

    def __enter__(self) -> bool:
        self._users.append(None)
        return not self.retired

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._users.pop()
        if self.retired:
            self.retire()

    def hold(self) -> object | None:
        """Something that keeps the resource open while it lives, or `None` if that is too late."""
        if (hold := self._hold()) is None:  # Callers share one, since making it takes a while.
            hold = _Hold()
            self.__enter__()
            when_collected(hold, self.__exit__, None, None, None)
            self._hold = weakref.ref(hold)
        return None if self.retired else hold

    def retire(self) -> None:
        """Admit no more users, and close the resource as soon as it has none."""
        self.retired = True
        if self._users:
            return
        try:
            close = self._close.pop()
        except IndexError:  # It is closed already.
            return
        close()
