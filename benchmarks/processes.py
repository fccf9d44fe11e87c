"""Runtimes that take turns, each in a process of its own, and both ends of talking to one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parents[1]

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own threads would spin beside the runtime's.
    "EPKIT_CACHE_SIZE": "0",  # Session creation is timed from the model itself.
}

_T = TypeVar("_T")


class WorkerProcess:
    """A Python module that answers each line of JSON with one, after a first line of its own.

    It is stopped between its turns, so that no spinning thread takes time from another runtime.
    If it dies, `failure` says why, and every reply is `None`.
    """

    def __init__(
        self,
        python: str,
        module: str,
        arguments: Sequence[object],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.failure: str | None = None
        self._log = log
        with log.open("wb") as errors:
            self._process = subprocess.Popen(
                [python, "-m", module, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=ROOT,
                env=environment or os.environ | _ENVIRONMENT,
                bufsize=0,
            )

    def ask(self, request: object) -> Any:
        assert self._process.stdin is not None
        if self.failure:
            return None
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
        return self.reply()

    def reply(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            self._process.send_signal(signal.SIGSTOP)
            return json.loads(line)
        status = self._process.wait()
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        self.failure = f"exit status {status}: {' '.join(map(str.strip, last_lines))}"
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def rotated(workers: Sequence[_T], turn: int) -> list[_T]:
    """The order of that turn: each worker goes first equally often."""
    first = turn % len(workers) if workers else 0
    return [*workers[first:], *workers[:first]]


@contextlib.contextmanager
def replying() -> Iterator[Callable[[object], None]]:
    """In a worker, gives the function that replies. What a runtime prints goes to the log."""
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        yield lambda reply: print(json.dumps(reply), file=replies)


def requests() -> Iterator[Any]:
    """In a worker, what it is asked."""
    return map(json.loads, sys.stdin)


def peak_memory() -> int:
    """In bytes. On Linux `ru_maxrss` would include the parent's peak."""
    if sys.platform == "linux":
        return _linux_status("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_memory() -> int:
    """In bytes, with the mapped files that are in memory. Only on Linux."""
    return _linux_status("VmRSS")


def _linux_status(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024
