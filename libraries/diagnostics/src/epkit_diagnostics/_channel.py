"""The listener that `epkit ps` and `epkit trace` connect to.

A client sends one line of JSON, and gets a greeting and then trace events, a line each. It ends
by sending anything more, or by closing. One thread serves all clients, and blocks on none.
"""

from __future__ import annotations

import contextlib
import json
import logging
import sys
import time

from epkit.sdk import ProfileLevel, hookimpl
from epkit.sdk.events import EventQueue, Interest, ListenerControl
from epkit_diagnostics import _addresses as addresses
from epkit_diagnostics._trace_format import TraceFormatter
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import ignoring, reraise_interruption
from epkit_graph.support.json_values import to_json_value
from epkit_graph.support.switches import is_switched_off
from epkit_graph.support.workers import POLL_INTERVAL, Worker
from epkit_platform import after_fork, channels

MAX_CLIENTS = 32

_CLIENT_TIMEOUT = 10.0
"""Seconds that a client may take to send its request, or to make room for its last events."""
_FLUSH_TIMEOUT = 0.25
"""Seconds that clients get to read their last events when the server stops."""
_STOP_TIMEOUT = 2.0


class _Client:
    """One connection: awaiting a request, then subscribed, then leaving once all is sent."""

    def __init__(self, connection: channels.Connection, server: _Server) -> None:
        self.connection = connection
        self.unsent = memoryview(b"")
        self.leaving = False
        self._server = server
        self._request = b""
        self._queue: EventQueue | None = None
        self._formatter = TraceFormatter()
        self._deadline = time.monotonic() + _CLIENT_TIMEOUT

    def serve(self) -> bool:
        """Do what can be done without waiting. Returns false when the connection is done."""
        try:
            if not self.leaving:
                self._receive()
            self._send()
        except OSError:
            return False
        if self.leaving and not self.unsent:
            return False
        subscribed = self._queue is not None and not self.leaving
        return subscribed or time.monotonic() < self._deadline

    def leave(self) -> None:
        if not self.leaving and self._queue is not None:
            self._queue.close()
        self.leaving = True
        self._deadline = time.monotonic() + _CLIENT_TIMEOUT

    def close(self) -> None:
        self.leave()
        self.connection.close()

    def _receive(self) -> None:
        if (data := self.connection.receive(addresses.MAX_REQUEST_SIZE, timeout=0)) is None:
            return
        if not data or self._queue is not None:
            self.leave()
            return
        self._request += data
        try:
            if len(self._request) > addresses.MAX_REQUEST_SIZE:
                raise ValueError(f"a request has at most {addresses.MAX_REQUEST_SIZE} bytes")
            if b"\n" in data:
                self._start(_parse_request(self._request))
        except (ValueError, RecursionError) as error:
            self._buffer([json.dumps({"error": str(error)})])
            self.leave()

    def _start(self, interest: Interest) -> None:
        self._formatter = TraceFormatter()
        control = self._server.control
        self._queue = control.open_queue(interest, wake=self._server.wake)
        known = self._formatter.lines(control.rundown())
        greeting = {
            "version": addresses.PROTOCOL_VERSION,
            "command": to_json_value(sys.orig_argv[:32]),
            "rundown": 1 + len(known),
        }
        self._buffer([json.dumps(greeting), self._formatter.header(), *known])

    def _buffer(self, lines: list[str]) -> None:
        fitting = [
            line if len(line) < addresses.MAX_LINE_SIZE else self._formatter.dropped_line(1)
            for line in lines
        ]
        self.unsent = memoryview("\n".join([*fitting, ""]).encode())

    def _send(self) -> None:
        self._send_unsent()
        # Events stay in their bounded queue for as long as the client has not read earlier ones.
        if not self.unsent and self._queue is not None:
            self._buffer(self._formatter.lines(self._queue.take()))
            self._send_unsent()

    def _send_unsent(self) -> None:
        if self.unsent and (sent := self.connection.send(self.unsent)):
            self.unsent = self.unsent[sent:]
            self._deadline = time.monotonic() + _CLIENT_TIMEOUT


def _parse_request(line: bytes) -> Interest:
    request = json.loads(line)
    if not isinstance(request, dict):
        raise ValueError("a request is a JSON object")
    if request.get("version") != addresses.PROTOCOL_VERSION:
        raise ValueError(f"the process speaks version {addresses.PROTOCOL_VERSION} of the protocol")
    log_level, profile = request.get("log_level"), request.get("profile", 0)
    if log_level is not None and (type(log_level) is not int or not 0 <= log_level <= 100):
        raise ValueError("log_level is null, or a whole number from 0 to 100")
    if type(profile) is not int or profile not in list(ProfileLevel):
        raise ValueError("profile is 0, 1 or 2")
    return Interest(log_level=log_level, profile=profile)


class _Server:
    """The listener, its clients, and the thread that serves them."""

    def __init__(self, control: ListenerControl, directory: str) -> None:
        self.control = control
        self._listener = addresses.listen_in(directory)
        self._clients: list[_Client] = []
        self.worker = Worker("epkit-channel", step=self._step, wake=self.wake, finish=self._finish)

    def wake(self) -> None:
        with ignoring(OSError):
            self._listener.wake()

    def withdraw(self) -> None:
        with ignoring(OSError):
            self._listener.withdraw()

    def close_descriptors(self) -> None:
        self._listener.close()
        for client in self._clients:
            with contextlib.suppress(OSError):
                client.connection.close()

    def _step(self) -> None:
        self._wait(POLL_INTERVAL if self._clients else None)
        self._serve_clients()
        self._accept()

    def _wait(self, seconds: float | None) -> None:
        reading = [client.connection for client in self._clients if not client.unsent]
        writing = [client.connection for client in self._clients if client.unsent]
        self._listener.wait(reading, writing, seconds)

    def _serve_clients(self) -> None:
        for client in self._clients.copy():
            if not client.serve():
                client.close()
                self._clients.remove(client)

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()
        except OSError:  # Probably out of descriptors. Retrying at once would spin.
            time.sleep(POLL_INTERVAL)
            return
        if connection is None:
            return
        if connection.peer_is_this_user() and len(self._clients) < MAX_CLIENTS:
            self._clients.append(_Client(connection, self))
        else:
            connection.close()

    def _finish(self) -> None:
        self.withdraw()
        for client in self._clients:
            client.leave()
        deadline = time.monotonic() + _FLUSH_TIMEOUT
        self._serve_clients()
        while self._clients and (remaining := deadline - time.monotonic()) > 0:
            self._wait(remaining)
            self._serve_clients()
        self.close_descriptors()


class Channel:
    """A default listener that runs a server for as long as the process has a session."""

    def __init__(self) -> None:
        self._sessions: set[int] = set()
        self._server: _Server | None = None
        self._lock = Lock()
        self._has_warned = False
        self._is_closed = False

    @hookimpl
    def epkit_listen(self, control: ListenerControl) -> None:
        self._control = control
        after_fork(self._reset_in_child)

    @hookimpl
    def epkit_session_opened(self, session: int) -> None:
        self._sessions.add(session)
        self._update_server()

    @hookimpl
    def epkit_session_closed(self, session: int) -> None:
        if session in self._sessions:
            self._sessions.discard(session)
            self._update_server()

    @hookimpl
    def epkit_unlisten(self) -> None:
        # A daemon thread may be opening a session right now, and nobody would remove its address.
        self._is_closed = True
        self._update_server()

    def _update_server(self) -> None:
        """Start the server if there is a session, and stop it if there is none."""
        stopping = None
        with self._lock:
            wanted = bool(self._sessions) and not self._is_closed
            if wanted and self._server is None:
                self._server = self._start_server()
            if not wanted and self._server is not None:
                stopping, self._server = self._server, None
                stopping.withdraw()
        if stopping is not None:
            stopping.worker.stop(_STOP_TIMEOUT)

    def _reset_in_child(self) -> None:
        """Close the child's copy of the parent's socket, and listen on a new one."""
        if self._server is not None:
            self._server.close_descriptors()
            self._server = None
        self._update_server()

    def _start_server(self) -> _Server | None:
        if not channels.SUPPORTED or is_switched_off("EPKIT_DIAGNOSTICS"):
            return None
        failures = []
        for directory in addresses.directories():
            try:
                server = _Server(self._control, directory)
            except OSError as error:
                reraise_interruption()
                failures.append(str(error))
            else:
                server.worker.start()
                return server
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("epkit").warning(
                "`epkit trace` cannot reach this process: %s. Set EPKIT_DIAGNOSTICS_DIR to a "
                "private directory, or EPKIT_DIAGNOSTICS=0.",
                "; ".join(failures),
            )
        return None
