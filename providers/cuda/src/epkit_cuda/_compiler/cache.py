"""Compiled kernels on disk.

An entry of version 1 is: the line `epkit-cubin 1`; a line with the SHA-256 of the rest; the
compiler's log; a zero byte; and the cubin.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from epkit.sdk import reraise_interruption
from epkit_cuda._log import logger
from epkit_toolkit import user_cache_folder, whole_file

_HEADER = b"epkit-cubin 1"
_MAX_BYTES = 1 << 30


class Cubin(NamedTuple):
    """Machine code, and the compiler's report of its registers and spills."""

    image: bytes
    log: str


def folder() -> Path:
    return Path(os.environ.get("EPKIT_CUDA_CACHE") or user_cache_folder("epkit-cuda"))


def load(key: str) -> Cubin | None:
    """The entry, unless it is missing, damaged or of another version."""
    try:
        header, digest, body = (folder() / f"{key}.cubin").read_bytes().split(b"\n", 2)
    except (OSError, ValueError):
        reraise_interruption()
        return None
    if header != _HEADER or digest != _digest(body):
        return None
    log, _, image = body.partition(b"\0")
    return Cubin(image, log.decode())


def store(key: str, cubin: Cubin) -> None:
    """If the folder cannot be written, log that. The kernel is then compiled again next time."""
    body = cubin.log.encode() + b"\0" + cubin.image
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with whole_file(folder() / f"{key}.cubin") as file:
            file.write(b"\n".join([_HEADER, _digest(body), body]))
    except OSError as error:
        reraise_interruption()
        logger.warning("a compiled kernel cannot be kept (set EPKIT_CUDA_CACHE): %s", error)


def prune(max_bytes: int = _MAX_BYTES) -> None:
    """Remove the oldest entries, until the rest fit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        entries = {path: path.stat() for path in folder().glob(f"{'[0-9a-f]' * 64}.cubin")}
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            max_bytes -= entries[path].st_size
            if max_bytes < 0:
                with contextlib.suppress(PermissionError):  # Windows keeps a file that is open.
                    path.unlink()


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
