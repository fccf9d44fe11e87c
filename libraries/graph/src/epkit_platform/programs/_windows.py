"""A process cannot replace its program here, so it starts another, waits, and ends as that did."""

from __future__ import annotations

import errno
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import ntsecuritycon
import win32api
import win32event
import win32job

from epkit_platform._win32 import os_errors

assert sys.platform == "win32"

STOP_SIGNALS = ("SIGINT", "SIGBREAK")

_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC00000FD: "stack overflow",
    0xC0000135: "a DLL was not found",
    0xC000013A: "Ctrl-C",
    0xC0000374: "heap corruption",
    0xC0000409: "aborted",
}

_semaphores: list[Any] = []


def is_native(path: str) -> bool:
    return os.path.isfile(path) and path.lower().endswith((".exe", ".com"))


def become(file: str, arguments: list[str]) -> NoReturn:
    # The console sends these to both processes. What they mean is for the program to say.
    for name in STOP_SIGNALS:
        signal.signal(signal.Signals[name], lambda *_: None)
    job = _job_that_ends_with_this_process()
    program = subprocess.Popen(arguments, executable=os.path.abspath(file), close_fds=False)
    try:
        with os_errors():
            handle = win32api.OpenProcess(ntsecuritycon.MAXIMUM_ALLOWED, False, program.pid)
            win32job.AssignProcessToJobObject(job, handle)
    except OSError:
        if program.poll() is None:  # Else it was merely too quick.
            program.kill()
            raise
    status = program.wait()
    os._exit(status - (status >> 31 << 32))  # Python takes the 32 bits as a signed number.


def _job_that_ends_with_this_process() -> Any:
    """So killing this process kills the program, though not the program's own children."""
    kind = win32job.JobObjectExtendedLimitInformation
    with os_errors():
        job: Any = win32job.CreateJobObject(None, "")  # type: ignore[func-returns-value]
        limits = win32job.QueryInformationJobObject(job, kind)
        limits["BasicLimitInformation"]["LimitFlags"] = (
            win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            | win32job.JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK
        )
        win32job.SetInformationJobObject(job, kind, limits)
    return job


def become_native(file: str, arguments: list[str], library: str) -> NoReturn:
    folder, name = os.path.split(library)
    own = os.path.join(os.path.dirname(os.path.abspath(file)), name)
    if os.path.exists(own) and not os.path.samefile(own, library):
        reason = f"Windows would load the {name} that lies beside it. Remedy: rename {own}"
        raise OSError(errno.EEXIST, reason)
    # The program inherits this. Unlike PATH, it comes before System32, where Windows has its own.
    with os_errors():
        win32api.SetDllDirectory(folder)
    become(file, arguments)


def preloading(library: str) -> dict[str, str]:
    folder = os.path.dirname(library)
    if os.pathsep in folder:
        raise ValueError(f"PATH cannot hold the {os.pathsep!r} in {folder}")
    return {"PATH": os.pathsep.join(filter(None, [folder, os.environ.get("PATH")]))}


def new_ticket() -> str:
    """The name of a semaphore that can be taken once, and that lasts as long as this process."""
    name = f"epkit-{os.urandom(16).hex()}"
    with os_errors():
        _semaphores.append(win32event.CreateSemaphore(None, 1, 1, name))  # type: ignore[arg-type]
    return name


@functools.cache
def holds_ticket(ticket: str) -> bool:
    """A program cannot tell whether it took another's place, so the first process to ask wins."""
    try:
        with os_errors():
            semaphore = win32event.OpenSemaphore(win32event.SYNCHRONIZE, False, ticket)
    except FileNotFoundError:
        return False
    return win32event.WaitForSingleObject(semaphore, 0) == win32event.WAIT_OBJECT_0


def command_line(arguments: Sequence[str]) -> str:
    return " ".join(f'"{each}"' if " " in each or not each else each for each in arguments)


def describe_ending(status: int) -> str:
    return _CRASHES.get(status) or f"exit status {status if status < 1 << 16 else hex(status)}"


def is_closed_pipe(error: OSError) -> bool:
    """The C runtime has no better number for "the pipe is being closed" than `EINVAL`."""
    is_bare = type(error) is OSError and error.filename is None and error.winerror is None
    return (is_bare and error.errno == errno.EINVAL) or isinstance(error, BrokenPipeError)
