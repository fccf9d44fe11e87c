"""The file format that cache entries and compiled files share.

    header     64 bytes: magic, version, flags, the index's offset and length, the index's digest
    sections   opaque bytes, each at a multiple of 64
    index      JSON: the file's kind, each section's offset, length and digest, and the contents

Numbers are little-endian and digests are BLAKE3. The index comes last, so a file is written in one
pass, and each section is checked only when it is used.
"""

from __future__ import annotations

import contextlib
import functools
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias

from blake3 import blake3

from epkit._artifacts.background import Background
from epkit.errors import Error, InvalidModel
from epkit_graph.load.storage import aligned_bytes, fill
from epkit_graph.support.interruptions import reraise_interruption
from epkit_graph.support.lifetime import when_collected
from epkit_platform import change_time

MAGIC = b"\x89EPKIT\r\n"
VERSION = 1
ALIGNMENT = 64
MAX_INDEX_BYTES = 1 << 30
MAP_THRESHOLD = 1 << 20
"""Smaller sections are read, since a mapping holds a descriptor and saves them nothing."""

_HEADER = struct.Struct("<8sIIQQ32s")
_BLOCK = 1 << 20

_Stamp: TypeAlias = tuple[int, int, int]
"""A file's size, modification time and change time.

A writer can put the first two back, as `cp -p` does. The third also moves with a rename, a link or
a chmod, so it only says when to look at the checksums again.
"""


class Damaged(Exception):
    """The file is not what was written. The message completes "the file ..."."""


class OtherVersion(Damaged):
    """The file is in a version of the format that this epkit does not read."""


class Writer:
    """Fills an empty, seekable file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._sections: list[tuple[int, int, str]] = []
        file.write(bytes(_HEADER.size))

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, chunks: Sequence[Any]) -> int:
        """Append the concatenation of contiguous buffers as a section, and give its number."""
        views = [view.cast("B") for chunk in chunks if (view := memoryview(chunk)).nbytes]
        offset = self._begin_section()
        hashing = Background(functools.partial(_digest_of, views), sum(map(len, views)))
        try:
            self._file.writelines(views)
        finally:
            hashing.wait()
        return self._end_section(offset, hashing.result())

    def add_blocks(self, blocks: Iterable[memoryview]) -> int:
        """The same for bytes that are not all in memory at once."""
        offset, digest = self._begin_section(), blake3()
        for block in blocks:
            digest.update(block)
            self._file.write(block)
        return self._end_section(offset, digest.hexdigest())

    def finish(self, kind: str, contents: dict[str, Any]) -> None:
        described = {"kind": kind, "sections": self._sections, "contents": contents}
        index = json.dumps(described, separators=(",", ":")).encode()
        header = _HEADER.pack(MAGIC, VERSION, 0, self.size, len(index), blake3(index).digest())
        self._file.write(index)
        self._file.seek(0)
        self._file.write(header)
        self._file.seek(0, os.SEEK_END)

    def _begin_section(self) -> int:
        self._file.write(bytes(-self.size % ALIGNMENT))
        return self.size

    def _end_section(self, offset: int, digest: str) -> int:
        self._sections.append((offset, self.size - offset, digest))
        return len(self._sections) - 1


def _digest_of(views: Iterable[memoryview]) -> str:
    digest = blake3()
    for view in views:
        digest.update(view)
    return digest.hexdigest()


class Container:
    """A file, or bytes, whose index has been read and checked.

    Attributes:
        contents: As given to `Writer.finish`. Read it within `expecting_damage`.
    """

    def __init__(self, source: int | bytes, name: str = "the file") -> None:
        """`source` is the bytes, or a descriptor that becomes the container's to close."""
        self._source = source
        self._name = name
        if isinstance(source, int):
            self._close = when_collected(self, os.close, source)
        self._opened = self._stamp()
        self._verified: dict[int, _Stamp] = {}
        self._is_watched = False
        self.size = self._opened[0]
        try:
            self._read_index()
        except BaseException:
            self.close()
            raise

    def section(self, number: int, *, may_map: bool = True) -> memoryview:
        """A section's bytes: checked, read-only, aligned, and valid after `close`."""
        offset, length, digest = self._section(number)
        fetch = self._map if may_map and self._maps(number) else self.read
        stamp = self._stamp()
        data = fetch(offset, length)
        if blake3(data).hexdigest() != digest:
            raise Damaged(f"is damaged: section {number} does not match its checksum")
        self._verified[number] = stamp
        return data

    def span(self, number: int) -> tuple[int, int]:
        """A section's offset and length."""
        return self._section(number)[:2]

    def digest(self, number: int) -> str:
        return self._section(number)[2]

    def check(self, number: int) -> None:
        """Check a section without keeping it in memory."""
        if not self._is_intact(number):
            self._require_unchanged()
            raise Damaged(f"is damaged: section {number} does not match its checksum")

    def watch(self, number: int) -> Callable[[], None] | None:
        """What to call before each use of a section's mapping; `None` if it is too small for one.

        A mapping follows its file: if that is overwritten, the bytes change or raise SIGBUS.
        """
        if not self._maps(number):
            return None
        self._is_watched = True

        def require_intact() -> None:
            if not self._is_intact(number):
                raise InvalidModel(
                    f"{self._name} was overwritten while this session had its weights mapped. "
                    "Create a new session; to replace a file that is in use, rename another to it."
                )

        return require_intact

    def read(self, offset: int, length: int) -> memoryview:
        """An aligned copy of some bytes. They are not compared with any checksum."""
        data = self._copy(offset, length)
        self._require_unchanged()
        if data is None:
            raise Damaged("is cut short")
        return data

    def close(self) -> None:
        if isinstance(self._source, int):
            self._close()

    def close_unless_watched(self) -> None:
        """Close the file, unless `watch` needs it: then it closes with the last such function."""
        if not self._is_watched:
            self.close()

    def _is_intact(self, number: int) -> bool:
        """Whether a section is as it was written. It is read only if the file has been touched."""
        stamp = self._stamp()
        if self._verified.get(number) == stamp:
            return True
        offset, length, digest = self._section(number)
        found = blake3()
        for start in range(0, length, _BLOCK):
            if (block := self._copy(offset + start, min(_BLOCK, length - start))) is None:
                return False
            found.update(block)
        if found.hexdigest() != digest:
            return False
        self._verified[number] = stamp
        return True

    def _maps(self, number: int) -> bool:
        return isinstance(self._source, int) and self._section(number)[1] >= MAP_THRESHOLD

    def _stamp(self) -> _Stamp:
        if isinstance(self._source, bytes):
            return len(self._source), 0, 0
        status = os.fstat(self._source)
        return status.st_size, status.st_mtime_ns, change_time(self._source, status)

    def _copy(self, offset: int, length: int) -> memoryview | None:
        buffer = aligned_bytes(length)
        if isinstance(self._source, bytes):
            buffer.data[:] = memoryview(self._source)[offset : offset + length]
        elif not fill(self._source, offset, buffer):
            return None
        return buffer.data.toreadonly()

    def _require_unchanged(self) -> None:
        if self._stamp()[:2] != self._opened[:2]:
            raise Damaged("has changed since it was opened")

    def _read_index(self) -> None:
        if self.size < _HEADER.size:
            raise Damaged("is cut short: it ends within its header")
        magic, version, flags, offset, length, digest = _HEADER.unpack(self.read(0, _HEADER.size))
        if magic != MAGIC:
            raise Damaged("was not written by epkit")
        if version != VERSION or flags:
            raise OtherVersion(
                f"is in format {version}.{flags}, and this epkit reads format {VERSION}.0"
            )
        if offset + length != self.size:
            how = "cut short" if offset + length > self.size else "too long"
            raise Damaged(f"is {how}: it has {self.size} bytes, and should have {offset + length}")
        if length > MAX_INDEX_BYTES:
            raise Damaged(f"has an index of more than {MAX_INDEX_BYTES} bytes")
        index = self.read(offset, length)
        if blake3(index).digest() != digest:
            raise Damaged("is damaged: its index does not match its checksum")
        with expecting_damage():
            described = json.loads(bytes(index))
            self.kind = str(described["kind"])
            self.contents: dict[str, Any] = dict(described["contents"])
            self._sections = [(int(at), int(n), str(each)) for at, n, each in described["sections"]]
        for start, count, _ in self._sections:
            if start % ALIGNMENT or not _HEADER.size <= start <= start + count <= offset:
                raise Damaged("is damaged: a section lies outside it")

    def _section(self, number: int) -> tuple[int, int, str]:
        if type(number) is not int or not 0 <= number < len(self._sections):
            raise Damaged(f"is damaged: it has no section {number!r}")
        return self._sections[number]

    def _map(self, offset: int, length: int) -> memoryview:
        assert isinstance(self._source, int)
        self._require_unchanged()
        slack = offset % mmap.ALLOCATIONGRANULARITY
        try:
            mapping = mmap.mmap(
                self._source, slack + length, access=mmap.ACCESS_READ, offset=offset - slack
            )
        except OSError:  # Not every file system can map.
            reraise_interruption()
            return self.read(offset, length)
        return memoryview(mapping)[slack:]


@contextlib.contextmanager
def expecting_damage() -> Iterator[None]:
    """Turns the errors of reading an index, which may hold any JSON at all, into `Damaged`."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as e:
        raise Damaged(f"is damaged: its index makes no sense ({type(e).__name__}: {e})") from e
