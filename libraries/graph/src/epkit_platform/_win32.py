"""What all the Windows modules need beside pywin32: its errors, and this user's access lists."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import ntsecuritycon
import pywintypes
import win32api
import win32security


@contextlib.contextmanager
def os_errors(path: str | None = None) -> Iterator[None]:
    """Turns pywin32's one exception into the subclass of `OSError` that Python would raise."""
    try:
        yield
    except pywintypes.error as error:
        raise OSError(0, error.strerror.rstrip("."), path, error.winerror) from None


@functools.cache
def this_user() -> Any:
    """The security identifier of the process's user."""
    token = win32security.OpenProcessToken(win32api.GetCurrentProcess(), win32security.TOKEN_QUERY)
    return win32security.GetTokenInformation(token, win32security.TokenUser)[0]


def only_this_user(inheritance: int = 0) -> Any:
    """An access list that allows this user everything, and nobody else anything."""
    allowed = win32security.ACL()
    allowed.AddAccessAllowedAceEx(
        win32security.ACL_REVISION, inheritance, ntsecuritycon.FILE_ALL_ACCESS, this_user()
    )
    return allowed
