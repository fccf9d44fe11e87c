"""Writing files so that nothing is lost: not the old contents, and not an input."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias

from epkit_graph.support.interruptions import ignoring

Path: TypeAlias = "str | os.PathLike[str]"

DRAFT_NAME = r"\.[0-9a-f]{16}\.partial"
"""Matches what a killed writer leaves behind, where files cannot be made without a name."""

_DESCRIPTORS = "/proc/self/fd"
_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", _DESCRIPTORS)


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether `path` is a file that one of the others names too, through whatever links."""
    if not os.path.isfile(path):
        return False
    return any(os.path.isfile(other) and os.path.samefile(path, other) for other in others)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but the contents appear when the block ends well, or not at all.

    A pipe or a device is written directly, as is a file in a folder that cannot be written.
    """
    target = os.path.realpath(path)
    is_special = os.path.exists(path) and not os.path.isfile(path)
    is_stream = os.path.abspath(path).startswith(_STREAMS)
    if is_special or is_stream or not os.access(os.path.dirname(target), os.W_OK):
        with open(path, "wb") as file:
            yield file
        return
    exists = os.path.exists(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    mode = stat.S_IMODE(os.stat(target).st_mode) if exists else 0o666
    with replacing(target, mode=mode, durable=False) as file:
        yield file


@contextlib.contextmanager
def replacing(path: Path, *, mode: int, durable: bool) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, and leaves readers of the old one alone."""
    folder = os.path.dirname(path) or os.curdir
    draft = os.path.join(folder, f".{os.urandom(8).hex()}.partial")
    try:
        nameless = _open_nameless(folder, mode)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        with open(os.open(draft, flags, mode) if nameless is None else nameless, "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if nameless is not None:
                # A link replaces nothing, so the file needs a name of its own for a moment.
                # Only with a descriptor for the folder does `link` follow the symbolic link.
                os.link(f"{_DESCRIPTORS}/{nameless}", draft, src_dir_fd=nameless)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def _open_nameless(folder: str, mode: int) -> int | None:
    """A file that vanishes with its process, however that ends, if the system has such files."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with ignoring(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode)
    return None
