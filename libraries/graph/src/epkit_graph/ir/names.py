"""Keeps names unique."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    """Hands out each name once. A reserved name is never invented, only taken."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved = set(reserved)
        self._taken: set[str] = set()
        self._next_suffix: dict[str, int] = {}

    def reserve(self, names: Iterable[str]) -> None:
        self._reserved.update(names)

    def take(self, wanted: str) -> str:
        """`wanted` if nobody has it yet, or else a numbered form of it."""
        if wanted in self._taken:
            return self.invent(wanted)
        self._taken.add(wanted)
        return wanted

    def invent(self, stem: str) -> str:
        """A numbered form of `stem`."""
        suffix = self._next_suffix.get(stem, 0)
        while (name := f"{stem}_{suffix}") in self._taken or name in self._reserved:
            suffix += 1
        self._next_suffix[stem] = suffix + 1
        self._taken.add(name)
        return name
