"""A child process for code that may crash or hang. Requests and replies are lines of JSON."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from epkit_platform import programs

_LAST_WORDS = 400


class WorkerDied(Exception):
    """It crashed, or was killed for taking too long."""


@contextlib.contextmanager
def conversation() -> Iterator[tuple[Iterator[Any], Callable[[object], None]]]:
    """For the child process: gives the incoming requests, and a function that sends a reply."""
    faulthandler.enable()
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        # Keep a provider's own printing and reading away from the pipes of requests and replies.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        yield map(json.loads, requests), functools.partial(_send, replies)


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(json.dumps(message, default=str).encode() + b"\n")
    pipe.flush()


class WorkerProcess:
    """Runs `module`, which calls `conversation`, with `variables` added to its environment."""

    def __init__(self, module: str, variables: Mapping[str, str] | None = None) -> None:
        environment = {**os.environ, "EPKIT_DIAGNOSTICS": "0", **(variables or {})}
        environment.pop("EPKIT_PROVIDERS", None)
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `stop` closes it
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=environment,
        )
        threading.Thread(target=self._read_replies, daemon=True).start()

    def ask(self, request: object, timeout: float) -> Any:
        assert self._process.stdin is not None
        self._output.seek(0)  # On Windows the worker shares the position, and does not append.
        self._output.truncate()
        with contextlib.suppress(OSError):  # A dead worker is reported below.
            _send(self._process.stdin, request)
        try:
            reply = self._replies.get(timeout=timeout)
            if reply.endswith(b"\n"):
                return json.loads(reply)
            status = self._process.wait(timeout)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise WorkerDied(f"no answer within {timeout:g} s") from None
        ending = programs.describe_ending(status)
        raise WorkerDied(f"the process ended ({ending}). {self._last_words()}".strip())

    def stop(self, timeout: float = 0) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._output.close()

    def _read_replies(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line)
        self._replies.put(b"")

    def _last_words(self) -> str:
        """The start of faulthandler's report, or else the end of what was printed."""
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2**16))
        text = " ".join(self._output.read().decode(errors="replace").split())
        if fatal := re.search("Fatal Python error|Windows fatal exception", text):
            return text[max(0, fatal.start() - 200) : fatal.start() + _LAST_WORDS]
        return text[-_LAST_WORDS:]
