"""Where the channel's sockets are, who may use them, and the limits that both ends agree on."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import struct
from collections.abc import Iterator

from epkit_graph.support.interruptions import ignoring

PROTOCOL_VERSION = 1
MAX_REQUEST_SIZE = 4096
MAX_LINE_SIZE = 1 << 20

SUPPORTED = hasattr(socket, "AF_UNIX") and hasattr(socket, "SO_PEERCRED")
"""Without a way to check the peer's user there is no channel."""

_SOCKET_NAME = re.compile(r"([0-9]{1,9})-[0-9a-f]{8}\.sock")
_MAX_ADDRESS_LENGTH = 107


def directories() -> list[str]:
    """A process listens in the first of these that it can. A client looks in all."""
    if chosen := os.environ.get("EPKIT_DIAGNOSTICS_DIR"):
        return [os.path.abspath(chosen)]
    # /tmp is first, as a service and the shell that looks for it rarely share these variables.
    parents = ["/tmp", os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR")]
    name = f"epkit-{os.geteuid()}"
    return list(dict.fromkeys(os.path.abspath(f"{parent}/{name}") for parent in parents if parent))


def check_private(directory: str) -> None:
    """Raise `OSError` unless this is a real directory that only this user can enter."""
    status = os.lstat(directory)
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError(f"{directory} is a link or a file")
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user")
    if status.st_mode & 0o077:
        raise PermissionError(f"{directory} is open to other users (chmod 700 closes it)")


def peer_is_this_user(connection: socket.socket) -> bool:
    ucred = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ucred.size)
    _pid, uid, _gid = ucred.unpack(credentials)
    return bool(uid == os.geteuid())


def listen_in(directory: str) -> tuple[socket.socket, str]:
    """Remove stale sockets, and create this process's. Returns it with its path."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(directory, 0o700)
    check_private(directory)
    for pid, other in sockets_in(directory):
        if not _is_running(pid):
            with ignoring(OSError):
                connect(other, timeout=0).close()
    # Containers that share the directory also share process ids, hence the random part.
    path = os.path.join(directory, f"{os.getpid()}-{os.urandom(4).hex()}.sock")
    unfinished = f"{path}.new"  # Until it listens, a socket looks stale to others.
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _address(unfinished) as address:
            listener.bind(address)
        listener.listen()
        listener.setblocking(False)
        os.rename(unfinished, path)
    except OSError:
        listener.close()
        remove(unfinished)
        raise
    return listener, path


def sockets_in(directory: str) -> list[tuple[int, str]]:
    """The process id and path of each socket."""
    matches = filter(None, map(_SOCKET_NAME.fullmatch, os.listdir(directory)))
    return [(int(match[1]), os.path.join(directory, match[0])) for match in matches]


def connect(path: str, timeout: float) -> socket.socket:
    """Connect to a socket, and remove it if nobody listens there any more."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        with _address(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, ConnectionRefusedError):
            remove(path)
        raise
    return connection


def remove(path: str) -> None:
    with ignoring(OSError):
        os.unlink(path)


def _is_running(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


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
