"""The bytes that the specialisations of a partition have in common, stored once.

An executable's bytes are cut into pieces at places that their contents choose. So the weights in
them give the same pieces wherever they lie, even within a vendor's opaque binary.

An entry of the kind `weights` holds the pieces that were new when some partition was saved.
Partitions name them by digest and not by entry, so any entry may go at any time: a partition that
misses a piece is compiled again, which stores it for the other partitions too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from blake3 import blake3

from epkit._artifacts.cache_folder import CacheFolder
from epkit._artifacts.container import Damaged, Writer, expecting_damage
from epkit._artifacts.keys import key_of
from epkit_graph.load.storage import aligned_bytes

_KIND = "weights"
_PREFIX_LENGTH = 16
_MIN_PIECE_BYTES = 16 << 10
_RARITY_BITS = 12  # Pieces then average 48 KiB.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WORDS_AT_ONCE = 1 << 16


class WeightStore:
    """The weights of one provider. Their keys start alike, so no other entry need be opened."""

    def __init__(self, cache: CacheFolder, provider: str) -> None:
        self._cache = cache
        self._provider = provider
        self._prefix = key_of(_KIND, provider)[:_PREFIX_LENGTH]

    def split(
        self, buffers: Sequence[memoryview], subject: str
    ) -> tuple[list[memoryview], list[tuple[int, str | None]]] | None:
        """Store the large pieces. Give the others, and each piece's size and digest, if stored.

        The result is `None` if there is no room for them.
        """
        pieces = [(piece, _digest(piece)) for buffer in buffers for piece in _pieces(buffer)]
        new = {digest: piece for piece, digest in pieces if digest}
        for digest, _ in self._find(new):
            del new[digest]

        def write(writer: Writer) -> dict[str, Any]:
            for each in new.values():
                writer.add([each])
            return {"subject": subject, "providers": [self._provider], "count": len(new)}

        key = self._prefix + key_of(list(new))[_PREFIX_LENGTH:]
        if new and not self._cache.save(key, _KIND, write):
            return None
        small = [piece for piece, digest in pieces if digest is None]
        return small, [(len(piece), digest) for piece, digest in pieces]

    def join(self, small: memoryview, layout: Any) -> memoryview:
        """The concatenation of the buffers that `split` was given. Raises `Damaged`."""
        with expecting_damage():
            try:
                joined = aligned_bytes(sum(size for size, _ in layout)).data
            except MemoryError:
                raise Damaged("does not fit in memory") from None
            places: dict[str, list[memoryview]] = {}
            rest = joined
            for size, digest in layout:
                place, rest = rest[:size], rest[size:]
                if digest is None:
                    place[:], small = small[:size], small[size:]
                else:
                    places.setdefault(digest, []).append(place)
            for digest, contents in self._find(places):
                for place in places.pop(digest):
                    place[:] = contents
        if places:
            raise Damaged("needs weights that have left the cache")
        return joined.toreadonly()

    def _find(self, digests: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        """Each of these pieces that is stored and intact, once."""
        missing = set(digests)
        for key, entry in self._cache.browse(self._prefix):
            try:
                with expecting_damage():
                    held = {entry.digest(at): at for at in range(entry.contents["count"])}
                wanted = [digest for digest in held if digest in missing]
                for digest in wanted:
                    yield digest, entry.section(held[digest], may_map=False)
                    missing.remove(digest)
                if wanted:
                    self._cache.mark_used(key, may_be_mapped=False)
            except (Damaged, OSError) as error:
                self._cache.log_unusable(key, error)
            if not missing:
                return


def _digest(piece: memoryview) -> str | None:
    return blake3(piece).hexdigest() if len(piece) >= _MIN_PIECE_BYTES else None


def _pieces(buffer: memoryview) -> Iterator[memoryview]:
    """Cut before each 8-byte word with a rare hash, unless that would leave a small piece."""
    data = np.frombuffer(buffer, np.uint8)
    words = data[: len(data) // 8 * 8].view(np.uint64)
    start = 0
    for first in range(0, len(words), _WORDS_AT_ONCE):
        hashes = words[first : first + _WORDS_AT_ONCE] * _MULTIPLIER >> np.uint64(64 - _RARITY_BITS)
        cuts = 8 * (first + np.flatnonzero(hashes == 1))  # Not 0, which is the hash of zeros.
        cuts = cuts[cuts <= len(data) - _MIN_PIECE_BYTES]
        while (next_cut := np.searchsorted(cuts, start + _MIN_PIECE_BYTES)) < len(cuts):
            yield data[start : cuts[next_cut]].data
            start = cuts[next_cut]
    yield data[start:].data
