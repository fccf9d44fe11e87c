"""Writing files so that nothing is lost: not the old contents, and not an input."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias

import epkit_platform as platform
from epkit_graph.support.interruptions import ignoring

Path: TypeAlias = "str | os.PathLike[str]"

DRAFT_NAME = r"\.[0-9a-f]{16}\.partial"
"""Matches what a killed writer leaves behind, where files cannot be made without a name."""


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Whether `path` is a file that one of the others names too, through whatever links."""
    own, candidates = platform.absolute(path), map(platform.absolute, others)
    if not os.path.isfile(own):
        return False
    return any(os.path.isfile(other) and os.path.samefile(own, other) for other in candidates)


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Like `open(path, "wb")`, but the contents appear when the block ends well, or not at all.

    A pipe or a device is written directly, as is a file in a folder that cannot be written.
    """
    if platform.is_stream(path) or not _can_be_replaced(platform.absolute(path)):
        with open(path, "wb") as file:
            yield file
        return
    target = platform.real_path(path)
    exists = os.path.exists(target)
    if exists and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    mode = stat.S_IMODE(os.stat(target).st_mode) if exists else 0o666
    with replacing(target, mode=mode, durable=False) as file:
        yield file


def _can_be_replaced(path: str) -> bool:
    is_special = os.path.exists(path) and not os.path.isfile(path)
    return not is_special and os.access(os.path.dirname(platform.real_path(path)), os.W_OK)


@contextlib.contextmanager
def replacing(path: Path, *, mode: int, durable: bool) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, and leaves readers of the old one alone.

    On Windows such readers prevent it, and the `PermissionError` says so.
    """
    folder = os.path.dirname(path) or os.curdir
    draft = platform.absolute(os.path.join(folder, f".{os.urandom(8).hex()}.partial"))
    try:
        nameless = give_name = None
        with ignoring(OSError):
            nameless, give_name = platform.open_nameless(folder, mode)
        opener = functools.partial(os.open, mode=mode)
        with open(draft if nameless is None else nameless, "xb", opener=opener) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if give_name is not None:
                give_name(draft)  # A link replaces nothing, so it needs its own name for a moment.
        platform.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
