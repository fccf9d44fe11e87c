"""Closing a resource that other threads may still be using."""

from __future__ import annotations

from collections.abc import Callable


class Lease:
    """Calls `close` once, when the resource has been retired and its last user has left.

    A user writes `with lease as is_open:`, and may touch the resource only if `is_open`. Nobody
    waits and no lock is taken, because appending to a list and popping from it are atomic.
    """

    __slots__ = ("_close", "_users", "retired")

    def __init__(self, close: Callable[[], None]) -> None:
        self.retired = False
        self._users: list[None] = []
        self._close = [close]

    def __enter__(self) -> bool:
        self._users.append(None)
        return not self.retired

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._users.pop()
        if self.retired:
            self.retire()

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
