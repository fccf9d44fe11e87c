"""The files and buffers that hold weights until a provider asks for them."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np
from blake3 import blake3

import epkit_platform as platform
from epkit_graph.errors import InvalidModel, ModelNotFound, SessionClosed
from epkit_graph.ir.types import Array
from epkit_graph.support.lifetime import when_collected

_ALIGNMENT = 64
_MAX_OPEN_FILES = 32
_CHEAP_TO_HASH = 32 << 20
_BLOCK = 1 << 18
"""Small enough to be still in the processor's cache when it is hashed."""


class Storage(Protocol):
    """A fixed run of bytes."""

    size: int

    def read(self, offset: int, length: int, alignment: int = 1) -> Array:
        """Some of the bytes, at an address that is a multiple of `alignment`."""

    def digest(self) -> str:
        """A hash of all the bytes."""

    def close(self) -> None:
        """Close the file, if there is one."""


def blocks_of(storage: Storage) -> Iterator[memoryview]:
    for start in range(0, storage.size, _BLOCK):
        yield storage.read(start, min(_BLOCK, storage.size - start)).data


class MemoryStorage:
    """A model that was passed as `bytes`."""

    def __init__(self, data: bytes) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self.size = len(data)

    def read(self, offset: int, length: int, alignment: int = 1) -> Array:
        view = self._data[offset : offset + length]
        if alignment == 1 or view.ctypes.data % alignment == 0:
            return view
        copy = aligned_bytes(length)
        copy[:] = view
        return copy

    def digest(self) -> str:
        return blake3(self._data.data).hexdigest()

    def close(self) -> None:
        """Nothing to do: arrays that were read are views, which keep the bytes alive."""


class FileStorage:
    """A file as it was when first opened.

    It is read, never mapped: a mapping turns a file that shrinks into SIGBUS. Holding it open keeps
    the weights within reach when the file is deleted or replaced by a rename.

    A writer can put the size and the date back, as `cp -p` does. That moves the change time, but so
    do a rename, a link and a chmod. The digests of what has been read tell them apart.
    """

    def __init__(self, path: str, *, hold_open: bool = True) -> None:
        self.path = path
        self._closed = False
        descriptor = _open_regular_file(path)
        self._release = when_collected(self, os.close, descriptor)
        status = os.fstat(descriptor)
        self.size = status.st_size
        self._identity = _identity(status, is_held=hold_open)
        self._change_time = platform.change_time(descriptor, status)
        # Hashing slows loading by half, and two builds do not share a date to the nanosecond.
        self._keeps_digests = self.size <= _CHEAP_TO_HASH or status.st_mtime_ns % 1000 == 0
        self._digests: dict[tuple[int, int], str] = {}
        self._descriptor = descriptor if hold_open else None
        if not hold_open:
            self._release()

    def read(self, offset: int, length: int, alignment: int = 1) -> Array:
        buffer = aligned_bytes(length)
        with self._reading() as descriptor:
            is_new = self._digests.keys().isdisjoint([(offset, length), (0, self.size)])
            if is_new and self._keeps_digests:
                starts = range(0, length, _BLOCK)
                parts = (buffer[start : start + _BLOCK] for start in starts)
                self._digests[offset, length] = self._read_into(parts, descriptor, offset)
            elif not fill(descriptor, offset, buffer):
                raise self._changed()
        return buffer

    def digest(self) -> str:
        with self._reading() as descriptor:
            if (0, self.size) not in self._digests:
                self._digests[0, self.size] = self._digest_now(descriptor, 0, self.size)
        return self._digests[0, self.size]

    def close(self) -> None:
        self._closed = True
        self._release()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[int]:
        if self._closed:
            raise SessionClosed(f"{self.path} was closed, so its weights cannot be read")
        descriptor = _open_regular_file(self.path) if self._descriptor is None else self._descriptor
        try:
            yield descriptor
            self._require_unchanged(descriptor)  # After reading, to detect a write during the read.
        except OSError as error:
            raise InvalidModel(f"cannot read {self.path}: {error.strerror}") from error
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def _require_unchanged(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if _identity(status, is_held=self._descriptor is not None) != self._identity:
            raise self._changed()
        if (change_time := platform.change_time(descriptor, status)) != self._change_time:
            for (offset, length), digest in self._digests.copy().items():
                if self._digest_now(descriptor, offset, length) != digest:
                    raise self._changed()
            self._change_time = change_time

    def _digest_now(self, descriptor: int, offset: int, length: int) -> str:
        block = aligned_bytes(min(_BLOCK, length))
        parts = (block[: length - start] for start in range(0, length, _BLOCK))
        return self._read_into(parts, descriptor, offset)

    def _read_into(self, parts: Iterable[Array], descriptor: int, offset: int) -> str:
        """Fill one part after another, and give the digest of them all."""
        digest = blake3()
        for part in parts:
            if not fill(descriptor, offset, part):
                raise self._changed()
            digest.update(part.data)
            offset += len(part)
        return digest.hexdigest()

    def _changed(self) -> InvalidModel:
        return InvalidModel(
            f"{self.path} has changed since the model was loaded, so its weights cannot be "
            "read any more. Create a new session."
        )


class ExternalFiles:
    """The files of a model's external data, which must lie in the model's folder."""

    def __init__(self, model_path: str | None, folder: str | None = None) -> None:
        self._folder = folder or (os.path.dirname(model_path) if model_path else None)
        self._model_path = model_path
        self.opened: dict[str, Storage] = {}

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(file.path for file in self.opened.values() if isinstance(file, FileStorage))

    def open(self, location: str) -> Storage:
        if location not in self.opened:
            hold_open = len(self.opened) < _MAX_OPEN_FILES
            self.opened[location] = FileStorage(self._locate(location), hold_open=hold_open)
        return self.opened[location]

    def close(self) -> None:
        for file in self.opened.values():
            file.close()

    def _locate(self, location: str) -> str:
        if self._folder is None:
            raise InvalidModel(
                f"its data is in the file {location!r}, but the model was not loaded from a folder "
                "in which to look. Pass the model's path instead of its contents."
            )
        is_anchored = platform.is_anchored(location)
        if not (is_anchored or platform.can_name_file(location)):
            raise InvalidModel(f"the location of its external data, {location!r}, names no file")
        relative = os.path.normpath(location)
        # Even to resolve a path on another computer would send the user's credentials there.
        if not is_anchored and relative.split(os.sep)[0] != os.pardir:
            try:
                path = platform.real_path(os.path.join(self._folder, relative))
            except OSError as error:
                raise InvalidModel(f"cannot open {location!r}: {error.strerror}") from error
            if any(platform.is_within(path, root) for root in self._roots()):
                return path
        raise InvalidModel(
            f"its external data {location!r} lies outside the model's folder, {self._folder}"
        )

    def _roots(self) -> Iterator[str]:
        """The folders into which a symbolic link beside the model may lead."""
        assert self._folder is not None
        folder = platform.real_path(self._folder)
        yield folder
        if self._model_path is not None:
            yield os.path.dirname(platform.real_path(self._model_path))
        # A hub cache links the files of CACHE/REPOSITORY/snapshots to the repository's blobs, and
        # the larger of those on to blobs that all repositories share.
        for repository, name in map(os.path.split, _parents(folder)):
            if name == "snapshots":
                yield os.path.join(repository, "blobs")
                yield os.path.join(os.path.dirname(repository), "blobs")


def _parents(path: str) -> Iterator[str]:
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def _open_regular_file(path: str) -> int:
    try:
        descriptor = platform.open_for_reading(path)
    except (FileNotFoundError, NotADirectoryError):
        raise ModelNotFound(f"the file {path} does not exist") from None
    except OSError as error:
        raise InvalidModel(f"cannot open {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelNotFound(f"{path!r} cannot be the name of a file: {error}") from None
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        kind = "a folder, not a file" if stat.S_ISDIR(mode) else "not a regular file"
        raise InvalidModel(f"{path} is {kind}")
    return descriptor


def _identity(status: os.stat_result, *, is_held: bool) -> tuple[int, ...]:
    """A file that is held open cannot become another, although on FAT a rename renumbers it."""
    numbers = () if is_held else (status.st_ino, status.st_dev)
    return status.st_size, status.st_mtime_ns, *numbers


def fill(descriptor: int, offset: int, buffer: Array) -> bool:
    """Read into all of `buffer`. False if the file ends first."""
    remaining = buffer.data
    while remaining:
        count = platform.read_at(descriptor, offset, remaining)
        if not count:
            return False
        remaining = remaining[count:]
        offset += count
    return True


def aligned_bytes(length: int) -> Array:
    padded = np.empty(length + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + length]
