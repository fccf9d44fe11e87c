"""Named pipes. The listener's file is empty: it gives the pipe's name, and ends with its process.

The names of pipes are shared by all users and open to the network, so the folder protects nothing:

- The pipe's access list admits only its owner, and it refuses clients on other computers.
- A listener does not start on a name that exists, and only its owner can add to its pipe.
- A client checks who owns the pipe, and does not let the other end act as its user.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import pywintypes
import win32event
import win32file
import win32pipe
import win32security
import winerror

from epkit_platform import _win32, absolute, user_cache_folder
from epkit_platform._win32 import os_errors

assert sys.platform == "win32"

SUPPORTED = True
SUFFIX = ".pipe"

_SECURITY_SQOS_PRESENT = 0x100000
_BUFFER_SIZE = 1 << 16
_LONGEST_WAIT = 0.1
"""Ctrl-C does not end a wait, and is seen between two."""


class _Operation:
    """A series of overlapped calls on a pipe. `event` is set whenever none is in progress."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._overlapped = pywintypes.OVERLAPPED()
        self.event = self._overlapped.hEvent = win32event.CreateEvent(None, True, True, None)
        self.is_pending = False
        self.buffer: Any = None

    def start(self, call: Callable[..., object], buffer: object) -> None:
        self.buffer = buffer  # Windows uses it until the call has ended.
        call(self._pipe, buffer, self._overlapped)
        self.is_pending = True

    def count(self, seconds: float) -> int | None:
        """The bytes that the call has moved, or `None` if it is still in progress."""
        if win32event.WaitForSingleObject(self.event, _milliseconds(seconds)):
            return None
        self.is_pending = False
        return win32file.GetOverlappedResult(self._pipe, self._overlapped, False)

    def await_cancellation(self) -> None:
        if self.is_pending:
            win32event.WaitForSingleObject(self.event, win32event.INFINITE)
            self.is_pending = False


class Connection:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._reading, self._writing = _Operation(pipe), _Operation(pipe)

    def peer_is_this_user(self) -> bool:
        """Windows has checked a client against the access list. What is left is the owner."""
        with os_errors():
            security = win32security.GetKernelObjectSecurity(
                self._pipe, win32security.OWNER_SECURITY_INFORMATION
            )
        return bool(security.GetSecurityDescriptorOwner() == _win32.this_user())

    def receive(self, size: int, timeout: float | None) -> bytes | None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            while not (data := self._read(size, min(deadline - time.monotonic(), _LONGEST_WAIT))):
                if time.monotonic() >= deadline:
                    return None
        except ConnectionError:
            return b""
        return data

    def send(self, data: bytes | memoryview) -> int:
        with os_errors():
            if not self._writing.is_pending:
                self._writing.start(win32file.WriteFile, bytes(data[:_BUFFER_SIZE]))
            return self._writing.count(0) or 0

    def close(self) -> None:
        self._pipe.Close()
        self._reading.await_cancellation()
        self._writing.await_cancellation()

    __del__ = close  # Or Windows would go on reading into a freed buffer.

    def _read(self, size: int, seconds: float) -> bytes:
        reading = self._reading
        try:
            with os_errors():
                if not reading.is_pending:
                    reading.start(win32file.ReadFile, win32file.AllocateReadBuffer(size))
                return bytes(reading.buffer[: reading.count(seconds) or 0])
        except OSError as error:
            if error.winerror != winerror.ERROR_OPERATION_ABORTED:
                raise
            return b""  # The thread that started the call has ended.


class Listener:
    def __init__(self, path: str) -> None:
        self._name = _pipe_name(path)
        self._woken = win32event.CreateEvent(None, False, False, None)
        self._offer(win32pipe.FILE_FLAG_FIRST_PIPE_INSTANCE)
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_TEMPORARY
        self._file = open(os.open(absolute(path), flags), "wb", buffering=0)  # noqa: SIM115

    def accept(self) -> Connection | None:
        with contextlib.suppress(BrokenPipeError), os_errors(self._name):  # It has left again.
            if not self._arrival.is_pending:
                self._arrival.start(_await_client, None)
            if self._arrival.count(0) is None:
                return None
        connected = self._pipe
        self._offer()  # So that the name is never free for someone else to take.
        return Connection(connected)

    def wait(
        self, reading: Sequence[Connection], writing: Sequence[Connection], seconds: float | None
    ) -> None:
        operations = [self._arrival, *(c._reading for c in reading), *(c._writing for c in writing)]
        events = [self._woken, *(each.event for each in operations)]
        timeout = win32event.INFINITE if seconds is None else _milliseconds(seconds)
        with os_errors():
            win32event.WaitForMultipleObjects(events, False, timeout)

    def wake(self) -> None:
        win32event.SetEvent(self._woken)

    def withdraw(self) -> None:
        self._file.close()

    def close(self) -> None:
        self._pipe.Close()
        self._arrival.await_cancellation()

    def _offer(self, flags: int = 0) -> None:
        """Each client uses up one instance of the pipe."""
        security = pywintypes.SECURITY_ATTRIBUTES()
        security.bInheritHandle = False
        security.SECURITY_DESCRIPTOR.SetSecurityDescriptorOwner(_win32.this_user(), False)
        security.SECURITY_DESCRIPTOR.SetSecurityDescriptorDacl(True, _win32.only_this_user(), False)
        with os_errors(self._name):
            self._pipe: Any = win32pipe.CreateNamedPipe(
                self._name,
                win32pipe.PIPE_ACCESS_DUPLEX | win32file.FILE_FLAG_OVERLAPPED | flags,
                win32pipe.PIPE_TYPE_BYTE | win32pipe.PIPE_REJECT_REMOTE_CLIENTS,
                win32pipe.PIPE_UNLIMITED_INSTANCES,
                _BUFFER_SIZE,
                _BUFFER_SIZE,
                0,
                security,
            )
        self._arrival = _Operation(self._pipe)


def connect(path: str, timeout: float) -> Connection:
    name, deadline = _pipe_name(path), time.monotonic() + timeout
    access = win32file.GENERIC_READ | win32file.GENERIC_WRITE
    flags = win32file.FILE_FLAG_OVERLAPPED | _SECURITY_SQOS_PRESENT | win32file.SECURITY_ANONYMOUS
    while True:
        try:
            with os_errors(name):
                pipe = win32file.CreateFile(
                    name, access, 0, None, win32file.OPEN_EXISTING, flags, None
                )
        except FileNotFoundError:
            raise ConnectionRefusedError(f"nobody listens on {name}") from None
        except OSError as error:
            if error.winerror != winerror.ERROR_PIPE_BUSY or time.monotonic() >= deadline:
                raise
            time.sleep(0.005)  # The listener is about to offer the next instance.
        else:
            return Connection(pipe)


def default_folders() -> list[str]:
    return [os.path.join(user_cache_folder("epkit"), "channels")]


def check_folder(folder: str) -> None:
    """Any folder is safe."""


def may_be_stale(pid: int) -> bool:
    return False


def _pipe_name(path: str) -> str:
    return rf"\\.\pipe\epkit-{os.path.basename(path).removesuffix(SUFFIX)}"


def _await_client(pipe: Any, _: None, overlapped: Any) -> None:
    if win32pipe.ConnectNamedPipe(pipe, overlapped) == winerror.ERROR_PIPE_CONNECTED:
        overlapped.Internal = 0  # The client came first, so no call is in progress.
        win32event.SetEvent(overlapped.hEvent)


def _milliseconds(seconds: float) -> int:
    return math.ceil(max(seconds, 0) * 1000)
