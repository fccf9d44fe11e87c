"""The cache folder: one container for each key, the least recently used dropped first.

Processes share it without locks. An entry appears by a rename and is never written again, so a
reader sees all of it or none, and keeps what it has mapped when the entry is removed. Windows
may not remove an entry that is in use, which then stays until a later trim.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import epkit_platform as platform
from epkit._artifacts.container import MAP_THRESHOLD, Container, Damaged, Writer
from epkit._events import core_logger
from epkit.errors import InvalidOption
from epkit_graph.support.files import DRAFT_NAME, replacing
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import ignoring, reraise_interruption

FOLDER_VARIABLE = "EPKIT_CACHE_DIR"
SIZE_VARIABLE = "EPKIT_CACHE_SIZE"
DEFAULT_SIZE = 4 << 30
MAX_ENTRIES = 2048

_SUFFIX = ".entry"
_ENTRY_NAME = r"[0-9a-f]{64}\.entry"
_ABANDONED_AFTER_SECONDS = 3600
_RECENT_SECONDS = 3600


@frozen(kw_only=True)
class CacheEntry:
    """One file of the compile cache.

    Attributes:
        kind: `"partition"` for one provider's bytes, `"plan"` for all that a session needs to
            start, `"weights"` for what the partitions of several shapes share, `"placement"` for
            what the policy `"fastest"` chose, and `"unreadable"` for an entry that is damaged or
            of another version.
        subject: The model that it was made for.
        size: In bytes.
        last_used: In seconds since the epoch.
    """

    key: str
    kind: str
    providers: tuple[str, ...]
    subject: str
    size: int
    last_used: float


class CacheFolder:
    """The compile cache on disk. A disk error is logged, and the session goes on uncached."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder = folder
        self.limit = limit

    @staticmethod
    def from_environment() -> CacheFolder:
        return CacheFolder(os.path.join(_configured_folder(), "compiled"), _configured_size())

    def open(self, key: str) -> Container | None:
        """The entry, for the caller to close; `None` if it is missing or unreadable."""
        try:
            container = _open_own(self._path(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (Damaged, OSError) as error:
            self.log_unusable(key, error)
            return None
        if container.contents.get("key") == key:
            return container
        container.close()
        self.log_unusable(key, Damaged("was written for another key"))
        return None

    def has_key_ending(self, suffix: str) -> bool:
        with ignoring(OSError):
            return any(self._files(f".*{re.escape(suffix + _SUFFIX)}"))
        return False

    def browse(self, prefix: str) -> Iterator[tuple[str, Container]]:
        """Open, in turn, each entry whose key starts so. That does not count as using it."""
        with ignoring(OSError):
            for name, status in sorted(self._files(f"(?={prefix}){_ENTRY_NAME}")):
                key = name.removesuffix(_SUFFIX)
                if (container := self.open(key)) is not None:
                    with contextlib.closing(container):
                        _put_back_last_use(self._path(key), status)
                        yield key, container

    def log_unusable(self, key: str, error: Exception) -> None:
        """Say why an entry is not used. If `error` was raised, call this while handling it."""
        reraise_interruption()
        why = error if isinstance(error, Damaged) else f"cannot be used: {error}"
        core_logger.info("compiling again, because the cache entry %s %s", self._path(key), why)

    def mark_used(self, key: str, *, may_be_mapped: bool = True) -> None:
        """Set the entry's access time. A new modification time would look like a changed file.

        It still makes each session that has mapped the entry verify it again, so for an entry
        that is large enough to be mapped, this is done at most once an hour.
        """
        path = self._path(key)
        with ignoring(OSError):
            status = os.stat(path)
            is_mapped = may_be_mapped and status.st_size >= MAP_THRESHOLD
            if not is_mapped or time.time() - status.st_atime > _RECENT_SECONDS:
                os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))

    def save(self, key: str, kind: str, write: Callable[[Writer], dict[str, Any]]) -> bool:
        """Store an entry, and give whether that worked.

        `write` adds the sections and gives the contents, `subject` and `providers` included.
        """
        try:
            platform.make_private_folder(self.folder)
            with replacing(self._path(key), mode=0o600, durable=False) as file:
                writer = Writer(file)
                writer.finish(kind, {**write(writer), "key": key})
                if writer.size > self.limit:
                    raise OSError(errno.EFBIG, f"the entry is larger than {SIZE_VARIABLE} allows")
            self._trim(keep=key + _SUFFIX)
        except OSError as error:
            reraise_interruption()
            core_logger.info("nothing is cached in %s: %s", self.folder, error.strerror or error)
            return False
        return True

    def entries(self) -> list[CacheEntry]:
        """The most recently used first."""
        found = [self._describe(name, status) for name, status in self._files(_ENTRY_NAME)]
        return sorted(found, key=lambda entry: -entry.last_used)

    def clear(self) -> list[CacheEntry]:
        """Remove epkit's own files, and give the entries that they were.

        If some cannot be removed, the first error is raised after the rest are gone.
        """
        removed, errors = self.entries(), []
        for name, _ in self._files(f"{_ENTRY_NAME}|{DRAFT_NAME}"):
            try:
                self._remove(name)
            except PermissionError as error:
                reraise_interruption()
                errors.append(error)
        if errors:
            raise errors[0]
        return removed

    def _path(self, key: str) -> str:
        return self._file(key + _SUFFIX)

    def _file(self, name: str) -> str:
        return platform.absolute(os.path.join(self.folder, name))

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            platform.remove(self._file(name))

    def _evict(self, name: str) -> None:
        try:
            self._remove(name)
        except PermissionError as error:
            reraise_interruption()
            core_logger.info("%s stays in the cache for now: %s", error.filename, error.strerror)

    def _files(self, pattern: str) -> Iterator[tuple[str, os.stat_result]]:
        try:
            names = os.listdir(self.folder)
        except (FileNotFoundError, NotADirectoryError):
            return
        for name in filter(re.compile(pattern).fullmatch, names):
            with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
                yield name, os.lstat(self._file(name))

    def _trim(self, keep: str) -> None:
        for name, status in self._files(DRAFT_NAME):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                self._evict(name)
        newest_first = sorted(
            self._files(_ENTRY_NAME), key=lambda file: (file[0] != keep, -file[1].st_atime_ns)
        )
        total = 0
        for count, (name, status) in enumerate(newest_first, 1):
            total += status.st_size
            if total > self.limit or count > MAX_ENTRIES:
                self._evict(name)

    def _describe(self, name: str, status: os.stat_result) -> CacheEntry:
        path = self._file(name)
        kind, providers, subject = "unreadable", [], ""
        with ignoring(Damaged, OSError, KeyError, TypeError):
            with contextlib.closing(_open_own(path)) as container:
                contents = container.contents
                providers, subject = list(contents["providers"]), str(contents["subject"])
                kind = container.kind
            _put_back_last_use(path, status)
        return CacheEntry(
            key=name.removesuffix(_SUFFIX),
            kind=kind,
            providers=tuple(map(str, providers)),
            subject=subject,
            size=status.st_size,
            last_used=status.st_atime,
        )


def _put_back_last_use(path: str, status: os.stat_result) -> None:
    """Reading a file may move its access time, although the entry was only looked at."""
    with ignoring(OSError):
        if os.stat(path).st_atime_ns != status.st_atime_ns:
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _open_own(path: str) -> Container:
    """An entry can run code, so it is read only if no other user could have written it."""
    descriptor = platform.open_for_reading(path)
    if not platform.is_own_file(descriptor):
        os.close(descriptor)
        raise Damaged("is not a file that only this user can write")
    return Container(descriptor, f"the cache entry {path}")


def _configured_folder() -> str:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return platform.absolute(os.path.expanduser(chosen))
    return platform.user_cache_folder("epkit")


def _configured_size() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip()
    if not text:
        return DEFAULT_SIZE
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?", text.upper())
    if match is None:
        raise InvalidOption(f"{SIZE_VARIABLE} must be a size such as 500M, 4G or 0, not {text!r}")
    return int(float(match[1]) * 1024 ** ("", "K", "M", "G", "T").index(match[2]))
