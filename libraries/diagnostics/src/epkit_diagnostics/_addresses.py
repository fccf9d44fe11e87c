"""Where the channel's listeners are, and the limits that both ends agree on."""

from __future__ import annotations

import contextlib
import os
import re

from epkit_graph.support.interruptions import ignoring
from epkit_platform import absolute, channels, remove

PROTOCOL_VERSION = 1
MAX_REQUEST_SIZE = 4096
MAX_LINE_SIZE = 1 << 20

_NAME = re.compile(r"([0-9]{1,9})-[0-9a-f]{8}" + re.escape(channels.SUFFIX))


def directories() -> list[str]:
    """A process listens in the first of these that it can. A client looks in all."""
    if chosen := os.environ.get("EPKIT_DIAGNOSTICS_DIR"):
        return [absolute(os.path.abspath(chosen))]
    return channels.default_folders()


def listen_in(directory: str) -> channels.Listener:
    """Remove stale addresses, and create this process's."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(directory, 0o700)
    for pid, other in addresses_in(directory):
        if channels.may_be_stale(pid):
            with ignoring(OSError):
                connect(other, timeout=0).close()
    # Containers that share the directory also share process ids, hence the random part.
    name = f"{os.getpid()}-{os.urandom(4).hex()}{channels.SUFFIX}"
    return channels.Listener(os.path.join(directory, name))


def addresses_in(directory: str) -> list[tuple[int, str]]:
    """Each listener's process id and path. Raises `OSError` if the directory is not safe."""
    channels.check_folder(directory)
    matches = filter(None, map(_NAME.fullmatch, os.listdir(directory)))
    return [(int(match[1]), os.path.join(directory, match[0])) for match in matches]


def connect(path: str, timeout: float) -> channels.Connection:
    """Connect to an address, and remove it if nobody listens there any more."""
    try:
        return channels.connect(path, timeout)
    except ConnectionRefusedError:
        with ignoring(OSError):
            remove(path)
        raise
