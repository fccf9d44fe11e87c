"""`epkit exec` imports this before it starts a program, so slow imports wait for their use."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn

STOP_SIGNALS = ("SIGINT", "SIGTERM")
"""By which a user asks a program to finish."""


def is_native(path: str) -> bool:
    """Whether the file is machine code. A pipe is not read, since Python must find it whole."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK | os.X_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def become(file: str, arguments: list[str]) -> NoReturn:
    """Have a program take this one's place: its streams, its signals and its exit status."""
    os.execv(file, arguments)


def become_native(file: str, arguments: list[str], library: str) -> NoReturn:
    """As `become`, for a program that must load `library`, given `preloading`'s variables.

    Raises `OSError` if it would load another of that name.
    """
    import signal

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # The program would inherit that.
        signal.signal(ignored_by_python, signal.SIG_DFL)
    become(file, arguments)


def preloading(library: str) -> dict[str, str]:
    """The variables with which programs load this library, and not their own of that name.

    Raises `ValueError` if they cannot hold its path.
    """
    if " " in library or ":" in library:
        raise ValueError(f"LD_PRELOAD cannot hold the space or ':' in {library}")
    # Programs find their own copy by RPATH, which only preloading overrides. What the user preloads
    # stays first, as a sanitizer's runtime must.
    names = [os.environ.get("LD_PRELOAD"), f"{library}.1", library]
    return {"LD_PRELOAD": ":".join(filter(None, names))}


def new_ticket() -> str:
    """Text for `holds_ticket`. It has no colon."""
    return str(os.getpid())


def holds_ticket(ticket: str) -> bool:
    """True in one process: the ticket's maker or the program that it became, not their children."""
    return ticket == str(os.getpid())


def command_line(arguments: Sequence[str]) -> str:
    """As a user would type it."""
    import shlex

    return shlex.join(arguments)


def describe_ending(status: int) -> str:
    """What `subprocess` gives as `returncode`, in words."""
    import signal

    return (status < 0 and signal.strsignal(-status)) or f"exit status {status}"


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because the reader has gone."""
    return isinstance(error, BrokenPipeError)
