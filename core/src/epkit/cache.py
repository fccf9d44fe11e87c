"""Looking into the compile cache, and emptying it.

`EPKIT_CACHE_DIR` moves the cache and `EPKIT_CACHE_SIZE` bounds it. Both are read at each use.
"""

from pathlib import Path

from epkit._artifacts.cache_folder import CacheEntry, CacheFolder

__all__ = ["CacheEntry", "clear", "entries", "folder", "size_limit"]


def folder() -> Path:
    """Where the entries are kept. The folder need not exist yet."""
    return Path(CacheFolder.from_environment().folder)


def size_limit() -> int:
    """The most bytes that the entries may take together; 0 if the cache is off."""
    return CacheFolder.from_environment().limit


def entries() -> list[CacheEntry]:
    """All entries, the most recently used first."""
    return CacheFolder.from_environment().entries()


def clear() -> list[CacheEntry]:
    """Remove all entries, and give them. Live sessions, in any process, are not harmed."""
    return CacheFolder.from_environment().clear()
