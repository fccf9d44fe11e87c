"""Large buffers that several entries of the compile cache share, found by their contents.

An entry of the kind `weights` holds those that were new when some partition was saved. Partitions
name them by digest and not by entry, so any entry may go at any time: a partition that misses a
buffer is compiled again, and its weights are then stored for the other partitions too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from blake3 import blake3

from epkit._artifacts.cache_folder import CacheFolder
from epkit._artifacts.container import Damaged, Writer, expecting_damage
from epkit._artifacts.keys import key_of
from epkit_graph.load.storage import aligned_bytes

MIN_SHARED_BYTES = 16 << 10

_KIND = "weights"
_PREFIX_LENGTH = 16


def has_weights(buffers: Sequence[memoryview]) -> bool:
    """Bytes that come as one buffer are a vendor's own, and differ from shape to shape."""
    return len(buffers) > 1 and any(each.nbytes >= MIN_SHARED_BYTES for each in buffers)


class WeightStore:
    """The weights of one provider. Their keys start alike, so no other entry need be opened."""

    def __init__(self, cache: CacheFolder, provider: str) -> None:
        self._cache = cache
        self._provider = provider
        self._prefix = key_of(_KIND, provider)[:_PREFIX_LENGTH]

    def split(
        self, buffers: Sequence[memoryview], subject: str
    ) -> tuple[list[memoryview], list[tuple[int, str | None]]] | None:
        """Store the large buffers. Give the others, and each buffer's size and digest, if stored.

        The result is `None` if there is no room for them.
        """
        digests = [_digest(each) if each.nbytes >= MIN_SHARED_BYTES else None for each in buffers]
        new = {digest: each for digest, each in zip(digests, buffers, strict=True) if digest}
        for digest, _ in self._find(new):
            del new[digest]

        def write(writer: Writer) -> dict[str, Any]:
            for each in new.values():
                writer.add([each])
            return {"subject": subject, "providers": [self._provider], "count": len(new)}

        key = self._prefix + key_of(list(new))[_PREFIX_LENGTH:]
        if new and not self._cache.save(key, _KIND, write):
            return None
        pairs = list(zip(buffers, digests, strict=True))
        small = [each for each, digest in pairs if digest is None]
        return small, [(each.nbytes, digest) for each, digest in pairs]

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
        """Each of these buffers that is stored and intact, once."""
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


def _digest(buffer: memoryview) -> str:
    return blake3(buffer.cast("B")).hexdigest()
