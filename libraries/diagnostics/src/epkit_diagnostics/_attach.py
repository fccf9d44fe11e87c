"""The client's end of the channel: finding this user's processes, and following one."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from epkit.errors import AttachError
from epkit.sdk import ProfileLevel
from epkit_diagnostics import _addresses as addresses
from epkit_diagnostics._trace_format import TraceEvent
from epkit_diagnostics._trace_schema import fault_in_event, fault_in_greeting
from epkit_graph.support.interruptions import ignoring, reraise_interruption, unwraps_interruptions
from epkit_platform import channels


@dataclass(frozen=True)
class Process:
    """A process that holds sessions.

    Attributes:
        sessions: Each one's `session` id, `model`, `options`, `providers`, `placement` and `stats`.
        problem: Why the process did not describe itself, if it did not.
    """

    pid: int
    command: tuple[str, ...] = ()
    sessions: tuple[Mapping[str, Any], ...] = ()
    problem: str | None = None


class Attachment:
    """A live view of a process, as Chrome trace events. Made by `attach`.

    Attributes:
        rundown: The trace's header, each live session, then the recent warnings and failovers.
        ended: The process has closed its last session or exited, or `detach` was called.
    """

    def __init__(
        self, pid: int, connection: channels.Connection, request: Mapping[str, Any], timeout: float
    ) -> None:
        self.pid = pid
        self.ended = False
        self._connection = connection
        self._timeout = timeout
        self._lines: deque[bytes] = deque()
        self._partial = b""
        try:
            if not connection.peer_is_this_user():
                raise AttachError(f"Process {pid} belongs to another user.")
            with contextlib.suppress(OSError):  # Reading the greeting then fails, with a reason.
                connection.send(json.dumps(request).encode() + b"\n")
            greeting = self._expect()
            if "error" in greeting:
                raise AttachError(f"Process {pid} refused: {greeting['error']}.")
            if greeting.get("version") != addresses.PROTOCOL_VERSION:
                raise AttachError(f"Process {pid} speaks another version of the protocol.")
            self._refuse(fault_in_greeting(greeting))
            self.command: tuple[str, ...] = tuple(greeting["command"])
            self.rundown: list[TraceEvent] = [
                self._checked(self._expect()) for _ in range(greeting["rundown"])
            ]
        except BaseException:
            connection.close()
            raise

    @property
    def sessions(self) -> tuple[Mapping[str, Any], ...]:
        """The sessions of the rundown."""
        states = (event for event in self.rundown if event["cat"] == "State")
        return tuple(event["args"] for event in states if event["name"] == "session")

    def events(self, seconds: float | None = None) -> Iterator[TraceEvent]:
        """What happens from now on, for `seconds` or until the process closes its last session."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with ignoring(TimeoutError):
            while (event := self._next(deadline)) is not None:
                yield self._checked(event)

    def detach(self) -> list[TraceEvent]:
        """Disconnect, and return the remaining events. The process's levels are restored."""
        rest = []
        with contextlib.closing(self._connection), contextlib.suppress(OSError):
            with contextlib.suppress(ConnectionError):  # Its last events may still be unread.
                self._connection.send(b"\n")
            while (event := self._next(time.monotonic() + self._timeout)) is not None:
                rest.append(self._checked(event))
        self.ended = True
        return rest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _checked(self, event: TraceEvent) -> TraceEvent:
        self._refuse(fault_in_event(event))
        return event

    def _refuse(self, fault: str | None) -> None:
        if fault is not None:
            raise AttachError(f"Process {self.pid} sent a message with a bad {fault[:200]!r}.")

    def _expect(self) -> dict[str, Any]:
        try:
            message = self._next(time.monotonic() + self._timeout)
        except TimeoutError:
            raise AttachError(
                f"Process {self.pid} did not answer within {self._timeout:g} s. It may be stopped, "
                "or inside native code that holds the interpreter's lock."
            ) from None
        if message is None:
            raise AttachError(f"Process {self.pid} hung up: it is ending, or has too many clients.")
        return message

    def _next(self, deadline: float | None) -> dict[str, Any] | None:
        """The next message, or `None` at the end. Raises `TimeoutError` at the deadline."""
        while not self._lines:
            remaining = None if deadline is None else deadline - time.monotonic()
            if remaining is not None and remaining <= 0:
                raise TimeoutError
            if self.ended:
                return None
            if (data := self._connection.receive(1 << 16, remaining)) is None:
                continue
            if not data:
                self.ended = True
                return None
            *whole, self._partial = (self._partial + data).split(b"\n")
            if len(self._partial) > addresses.MAX_LINE_SIZE:
                raise AttachError(f"Process {self.pid} sent a line that is too long.")
            self._lines.extend(whole)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(self._lines.popleft()), dict):
                return message
        raise AttachError(f"Process {self.pid} sent something other than a JSON object.")


@unwraps_interruptions
def attach(
    pid: int,
    *,
    log_level: int | None = logging.INFO,
    profile: ProfileLevel = ProfileLevel.OFF,
    timeout: float = 10.0,
) -> Attachment:
    """Start following one of this user's processes. Its levels have changed when this returns."""
    for candidate, path in _listeners():
        if candidate == pid and (found := _try_attach(pid, path, log_level, profile, timeout)):
            return found
    raise AttachError(
        f"Process {pid} cannot be traced: it does not exist, holds no epkit session, belongs to "
        "another user, or was started with EPKIT_DIAGNOSTICS=0 or another EPKIT_DIAGNOSTICS_DIR."
    )


def processes(*, timeout: float = 2.0) -> list[Process]:
    """This user's processes that hold sessions, by process id."""
    found = []
    for pid, path in _listeners():
        try:
            if attachment := _try_attach(pid, path, None, ProfileLevel.OFF, timeout):
                attachment.detach()
                found.append(Process(pid, attachment.command, attachment.sessions))
        except AttachError as error:
            reraise_interruption()
            found.append(Process(pid, problem=str(error)))
    return found


def _listeners() -> list[tuple[int, str]]:
    if not channels.SUPPORTED:
        raise AttachError("Attaching to a process needs Linux or Windows.")
    found = []
    for directory in addresses.directories():
        with contextlib.suppress(OSError):  # No process would listen there either.
            found += addresses.addresses_in(directory)
    return sorted(found)


def _try_attach(
    pid: int, path: str, log_level: int | None, profile: ProfileLevel, timeout: float
) -> Attachment | None:
    try:
        connection = addresses.connect(path, timeout)
    except (ConnectionRefusedError, FileNotFoundError):
        return None
    except OSError as error:
        raise AttachError(f"Process {pid} cannot be reached: {error}.") from error
    request = {"version": addresses.PROTOCOL_VERSION, "log_level": log_level, "profile": profile}
    return Attachment(pid, connection, request, timeout)
