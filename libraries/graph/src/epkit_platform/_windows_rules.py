"""Windows' rules for names, and for files in use. Tests import this on any system."""

from __future__ import annotations

import contextlib
import errno
import ntpath
import os
import re
import time
from collections.abc import Iterator

_VERBATIM = "\\\\?\\"
_DEVICE = "\\\\.\\"
_MAX_PLAIN_LENGTH = 247
"""Of a folder's path, unless an administrator has allowed long paths."""

_UNFIT_NAME = re.compile(
    r"""(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³])\ *(\..*)?  # A device, in any folder.
      | .*[\0-\x1f:*?"<>|].*  # A colon starts the name of one of a file's other streams.
      | .*[ .]  # Windows drops these, and so opens another name than it was given.
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_RETRY_SECONDS = (0.01, 0.04, 0.15)


def absolute(path: str | os.PathLike[str]) -> str:
    text = ntpath.abspath(os.fsdecode(path))  # Windows itself resolves `..` before any link.
    return text if len(text) <= _MAX_PLAIN_LENGTH else _verbatim(text)


def real_path(path: str | os.PathLike[str]) -> str:
    if "\0" in os.fsdecode(path):
        raise ValueError("embedded null character")
    return absolute(ntpath.realpath(absolute(path)))


def is_within(path: str, folder: str) -> bool:
    inner, outer = (ntpath.normcase(ntpath.join(_verbatim(each), "")) for each in (path, folder))
    return inner.startswith(outer)


def is_anchored(path: str) -> bool:
    """Also `C:name` and `\\name`, which `isabs` may deny."""
    return path.startswith(("/", "\\")) or bool(ntpath.splitdrive(path)[0])


def can_name_file(relative_path: str) -> bool:
    names = set(re.split(r"[/\\]", relative_path)) - {ntpath.curdir, ntpath.pardir}
    return bool(relative_path) and not any(map(_UNFIT_NAME.fullmatch, names))


def is_stream(path: str | os.PathLike[str]) -> bool:
    """`NUL`, `CON` or a named pipe. Only to ask whether a pipe exists would connect to it."""
    return ntpath.abspath(path).startswith(_DEVICE)


def replace(source: str, target: str | os.PathLike[str]) -> None:
    for pause in _RETRY_SECONDS:  # Virus scanners and indexers hold each new file for a moment.
        with contextlib.suppress(PermissionError):
            return os.replace(source, absolute(target))
        time.sleep(pause)
    with _explained(target, "replace"):
        return os.replace(source, absolute(target))


def remove(path: str | os.PathLike[str]) -> None:
    with _explained(path, "delete"):
        os.unlink(absolute(path))


def _verbatim(path: str) -> str:
    """The form of an absolute path that may have up to 32,767 characters."""
    if path.startswith((_VERBATIM, _DEVICE)):
        return path
    return _VERBATIM + (f"UNC{path[1:]}" if path.startswith("\\\\") else path)


@contextlib.contextmanager
def _explained(path: str | os.PathLike[str], action: str) -> Iterator[None]:
    """Windows says "Access is denied" for a mapped file too."""
    try:
        yield
    except PermissionError as error:
        reason = (
            f"it is in use or protected, and Windows does not {action} a file that is open or "
            "mapped; close the sessions and programs that use it"
        )
        raise PermissionError(errno.EACCES, reason, os.fspath(path)) from error
