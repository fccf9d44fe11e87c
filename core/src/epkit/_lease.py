"""Closing a resource that other threads may be using."""

from __future__ import annotations

from collections.abc import Callable


class Lease:
    """Calls `close` once, when the resource has been retired and its last user has left.

    Nobody waits and no lock is taken: appending to a list and popping from it are atomic.
    """

    __slots__ = ("_close", "retired", "users")

    def __init__(self, close: Callable[[], None]) -> None:
        self.users: list[None] = []
        self.retired = False
        self._close = [close]

    def acquire(self) -> bool:
        """Become a user, unless the resource is retired."""
        self.users.append(None)
        if self.retired:
            self.release()
            return False
        return True

    def release(self) -> None:
        self.users.pop()
        if self.retired:
            self.retire()

    def retire(self) -> None:
        self.retired = True
        if self.users:
            return
        try:
            close = self._close.pop()
        except IndexError:
            return
        close()
