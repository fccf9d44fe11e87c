"""One trace of all the sessions of a process, asked for through the environment."""

from __future__ import annotations

import functools
import itertools
import os

from epkit.errors import ProfileError
from epkit.sdk import ProfileLevel
from epkit_graph.support.exit import at_exit
from epkit_graph.support.interruptions import ignoring
from epkit_platform import programs

_VARIABLE = "_EPKIT_COMPAT_PROFILE"


def request(path: str | os.PathLike[str]) -> None:
    """This process gets the path itself, also after it has replaced its program."""
    from epkit_diagnostics._trace_file import TraceFile, unwritable

    if _holds_something_else(path):
        raise unwritable(path, "it is no earlier trace, and the program may need it")
    TraceFile(path).close()  # A path that cannot be written should fail now.
    os.environ[_VARIABLE] = f"{programs.new_ticket()}:{os.path.abspath(path)}"


def _holds_something_else(path: str | os.PathLike[str]) -> bool:
    """Which files the program will read is not known, so only a trace may be replaced."""
    from epkit_diagnostics._trace_file import read_trace

    if not os.path.isfile(path) or not os.path.getsize(path):
        return False
    with ignoring(ProfileError):
        return not all("ph" in event for event in itertools.islice(read_trace(path), 1))
    return True


def start_if_requested() -> None:
    if requested := os.environ.get(_VARIABLE):
        ticket, _, path = requested.partition(":")
        stem, suffix = os.path.splitext(path)
        _start(path if programs.holds_ticket(ticket) else f"{stem}.{os.getpid()}{suffix}")


@functools.cache
def _start(path: str) -> None:
    from epkit.diagnostics import listen
    from epkit_diagnostics._profiler import Profiler

    # The default profiler is not on before the first session, whose loading belongs in the trace.
    profiler = Profiler()
    listen(profiler)
    profile = profiler.epkit_start_profile(None, path, ProfileLevel.KERNELS, inputs=())
    # Leaving the block, unlike `end()`, raises nothing here: a failure has been logged already.
    at_exit(lambda: profile.__exit__(SystemExit))
