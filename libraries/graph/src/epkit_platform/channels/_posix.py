"""Unix sockets, in a folder that only their user can enter."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Sequence

assert sys.platform != "win32"

SUPPORTED = hasattr(socket, "SO_PEERCRED")
"""Without a way to check the peer's user there is no channel."""

SUFFIX = ".sock"

_MAX_ADDRESS_LENGTH = 107


class Connection:
    """One end of a stream."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def peer_is_this_user(self) -> bool:
        ucred = struct.Struct("iII")
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ucred.size)
        _pid, uid, _gid = ucred.unpack(credentials)
        return bool(uid == os.geteuid())

    def receive(self, size: int, timeout: float | None) -> bytes | None:
        """Up to `size` bytes: none at the end of the stream, and `None` if the time runs out."""
        if not _wait([(self._socket, select.POLLIN)], timeout):
            return None
        try:
            return self._socket.recv(size)
        except ConnectionError:
            return b""

    def send(self, data: bytes | memoryview) -> int:
        """How many of the bytes are sent, without waiting. The next call must offer the rest."""
        self._socket.setblocking(False)
        try:
            return self._socket.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0

    def close(self) -> None:
        """The peer can still read what was sent."""
        self._socket.close()


class Listener:
    """Accepts connections at a new path. Other threads may call `wake` and `withdraw`."""

    def __init__(self, path: str) -> None:
        self._path = path
        unfinished = f"{path}.new"  # Until it listens, a socket looks stale to others.
        with contextlib.ExitStack() as undo:
            self._wake_sender, self._wake_receiver = map(undo.enter_context, socket.socketpair())
            self._wake_sender.setblocking(False)
            self._socket = undo.enter_context(socket.socket(socket.AF_UNIX))
            with _address(unfinished) as address:
                self._socket.bind(address)
            undo.callback(os.unlink, unfinished)
            self._socket.listen()
            self._socket.setblocking(False)
            os.rename(unfinished, path)
            undo.pop_all()

    def accept(self) -> Connection | None:
        """A client that is waiting, if there is one."""
        try:
            return Connection(self._socket.accept()[0])
        except BlockingIOError:
            return None

    def wait(
        self, reading: Sequence[Connection], writing: Sequence[Connection], seconds: float | None
    ) -> None:
        """Until a client comes, a connection may be ready, or `wake`. At most 60 connections."""
        ready = _wait(
            [
                (self._socket, select.POLLIN),
                (self._wake_receiver, select.POLLIN),
                *((each._socket, select.POLLIN) for each in reading),
                *((each._socket, select.POLLOUT) for each in writing),
            ],
            seconds,
        )
        if self._wake_receiver.fileno() in ready:
            self._wake_receiver.recv(4096)

    def wake(self) -> None:
        self._wake_sender.send(b"!", socket.MSG_NOSIGNAL)

    def withdraw(self) -> None:
        """Remove the path, so that no new client finds it."""
        os.unlink(self._path)

    def close(self) -> None:
        """This alone leaves the path, as a forked child must."""
        for each in (self._socket, self._wake_sender, self._wake_receiver):
            with contextlib.suppress(OSError):
                each.close()


def connect(path: str, timeout: float) -> Connection:
    """Raises `ConnectionRefusedError` if the path has outlived its listener."""
    with contextlib.ExitStack() as undo, _address(path) as address:
        connected = undo.enter_context(socket.socket(socket.AF_UNIX))
        connected.settimeout(timeout)
        connected.connect(address)
        undo.pop_all()
    return Connection(connected)


def default_folders() -> list[str]:
    """Where this user's processes listen, best first."""
    # /tmp is first, as a service and the shell that looks for it rarely share these variables.
    parents = ["/tmp", os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR")]
    name = f"epkit-{os.geteuid()}"
    return list(dict.fromkeys(os.path.abspath(f"{parent}/{name}") for parent in parents if parent))


def check_folder(folder: str) -> None:
    """Raise `OSError` unless it is safe to listen in: a real folder, closed to all other users."""
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError(f"{folder} is a link or a file")
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    if status.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to other users (chmod 700 closes it)")


def may_be_stale(pid: int) -> bool:
    """Whether this process may have ended and left its path behind."""
    return not os.path.exists(f"/proc/{pid}")


def _wait(wanted: Sequence[tuple[socket.socket, int]], seconds: float | None) -> dict[int, int]:
    poll = select.poll()
    for each, events in wanted:
        poll.register(each, events)
    return dict(poll.poll(None if seconds is None else min(seconds, 1e6) * 1000))


@contextlib.contextmanager
def _address(path: str) -> Iterator[str]:
    """A name for `path` that is short enough for a socket's address."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_LENGTH:
        yield path
        return
    descriptor = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{os.path.basename(path)}"
    finally:
        os.close(descriptor)
