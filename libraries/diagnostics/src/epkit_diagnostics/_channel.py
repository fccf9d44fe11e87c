"""The socket through which `epkit ps` and `epkit trace` look into this process.

A client sends one line of JSON, and gets a greeting and then trace events, a line each. It ends
by closing its sending side. One thread serves all clients, and never blocks on any of them.
"""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import select
import sys
import time

from epkit._events import rundown
from epkit._events.bus import Interest, Subscription, bus
from epkit._events.logs import core_logger
from epkit._events.workers import READ_INTERVAL, Worker
from epkit.sdk import ProfileLevel
from epkit_diagnostics import _sockets as sockets
from epkit_diagnostics._trace_format import TraceFormatter, to_json_value
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import ignoring, reraise_interruption

MAX_CLIENTS = 32

_CLIENT_PATIENCE = 10.0
"""Seconds that a client may take to send its request, or to make room for its last events."""
_FAREWELL_PATIENCE = 0.25
_STOP_PATIENCE = 2.0


class _Client:
    """One connection: awaiting a request, then subscribed, then leaving once all is sent."""

    def __init__(self, connection: _socket.socket, server: _Server) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.unsent = memoryview(b"")
        self.leaving = False
        self._server = server
        self._request = b""
        self._subscription: Subscription | None = None
        self._formatter = TraceFormatter()
        self._deadline = time.monotonic() + _CLIENT_PATIENCE

    def serve(self) -> bool:
        """Do what can be done without waiting. False once the connection has no more use."""
        try:
            if not self.leaving:
                self._receive()
            self._send()
        except OSError:
            return False
        if self.leaving and not self.unsent:
            return False
        subscribed = self._subscription is not None and not self.leaving
        return subscribed or time.monotonic() < self._deadline

    def leave(self) -> None:
        if not self.leaving and self._subscription is not None:
            bus.unsubscribe(self._subscription)
        self.leaving = True
        self._deadline = time.monotonic() + _CLIENT_PATIENCE

    def close(self) -> None:
        self.leave()
        self.connection.close()

    def _receive(self) -> None:
        try:
            data = self.connection.recv(sockets.MAX_REQUEST_SIZE)
        except BlockingIOError:
            return
        if not data or self._subscription is not None:
            self.leave()
            return
        self._request += data
        try:
            if len(self._request) > sockets.MAX_REQUEST_SIZE:
                raise ValueError(f"a request has at most {sockets.MAX_REQUEST_SIZE} bytes")
            if b"\n" in data:
                self._start(_parse_request(self._request))
        except (ValueError, RecursionError) as error:
            self._queue([json.dumps({"error": str(error)})])
            self.leave()

    def _start(self, interest: Interest) -> None:
        self._formatter = TraceFormatter()
        self._subscription = Subscription(interest)
        self._subscription.wake = self._server.wake
        bus.subscribe(self._subscription)
        known = self._formatter.lines(rundown.rundown())
        greeting = {
            "version": sockets.PROTOCOL_VERSION,
            "command": to_json_value(sys.orig_argv[:32]),
            "rundown": 1 + len(known),
        }
        self._queue([json.dumps(greeting), self._formatter.header(), *known])

    def _queue(self, lines: list[str]) -> None:
        fitting = [
            line if len(line) < sockets.MAX_LINE_SIZE else self._formatter.dropped_line(1)
            for line in lines
        ]
        self.unsent = memoryview("\n".join([*fitting, ""]).encode())

    def _send(self) -> None:
        self._send_unsent()
        # Events stay in their bounded queue for as long as the client has not read earlier ones.
        if not self.unsent and self._subscription is not None:
            self._queue(self._formatter.lines(self._subscription.take()))
            self._send_unsent()

    def _send_unsent(self) -> None:
        if self.unsent:
            with contextlib.suppress(BlockingIOError):
                sent = self.connection.send(self.unsent, _socket.MSG_NOSIGNAL)
                self.unsent = self.unsent[sent:]
                self._deadline = time.monotonic() + _CLIENT_PATIENCE


def _parse_request(line: bytes) -> Interest:
    request = json.loads(line)
    if not isinstance(request, dict):
        raise ValueError("a request is a JSON object")
    if request.get("version") != sockets.PROTOCOL_VERSION:
        raise ValueError(f"the process speaks version {sockets.PROTOCOL_VERSION} of the protocol")
    log_level, profile = request.get("log_level"), request.get("profile", 0)
    if log_level is not None and (type(log_level) is not int or not 0 <= log_level <= 100):
        raise ValueError("log_level is null, or a whole number from 0 to 100")
    if type(profile) is not int or profile not in list(ProfileLevel):
        raise ValueError("profile is 0, 1 or 2")
    return Interest(log_level=log_level, profile=profile)


class _Server:
    def __init__(self, directory: str) -> None:
        self._listener, self.path = sockets.listen_in(directory)
        try:
            self._wake_sender, self._wake_receiver = _socket.socketpair()
        except OSError:
            self._listener.close()
            sockets.remove(self.path)
            raise
        self._wake_sender.setblocking(False)
        self._clients: list[_Client] = []
        self.worker = Worker("epkit-channel", step=self._step, wake=self.wake, finish=self._finish)

    def wake(self) -> None:
        with ignoring(OSError):
            self._wake_sender.send(b"!", _socket.MSG_NOSIGNAL)

    def close_descriptors(self) -> None:
        connections = [client.connection for client in self._clients]
        for each in (self._listener, self._wake_sender, self._wake_receiver, *connections):
            with contextlib.suppress(OSError):
                each.close()

    def _step(self) -> None:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        poll.register(self._wake_receiver, select.POLLIN)
        ready = self._wait(poll, READ_INTERVAL if self._clients else None)
        if self._wake_receiver.fileno() in ready:
            self._wake_receiver.recv(4096)
        self._serve_clients()
        if self._listener.fileno() in ready:
            self._accept()

    def _wait(self, poll: select.poll, seconds: float | None) -> dict[int, int]:
        for client in self._clients:
            reading = 0 if client.leaving else select.POLLIN
            poll.register(client.connection, reading | (select.POLLOUT if client.unsent else 0))
        return dict(poll.poll(None if seconds is None else seconds * 1000))

    def _serve_clients(self) -> None:
        for client in self._clients.copy():
            if not client.serve():
                client.close()
                self._clients.remove(client)

    def _accept(self) -> None:
        try:
            connection = sockets.accept(self._listener)
        except OSError:  # Out of descriptors, most likely, and the listener stays readable.
            time.sleep(READ_INTERVAL)
            return
        if sockets.peer_is_this_user(connection) and len(self._clients) < MAX_CLIENTS:
            self._clients.append(_Client(connection, self))
        else:
            connection.close()

    def _finish(self) -> None:
        sockets.remove(self.path)
        for client in self._clients:
            client.leave()
        deadline = time.monotonic() + _FAREWELL_PATIENCE
        self._serve_clients()
        while self._clients and (remaining := deadline - time.monotonic()) > 0:
            self._wait(select.poll(), remaining)
            self._serve_clients()
        self.close_descriptors()


_server: _Server | None = None
_lock = Lock()
_has_warned = False
_is_exiting = False


def follow_sessions() -> None:
    """Listen if the process has a live session, and not otherwise."""
    global _server
    retired = None
    with _lock:
        wanted = bool(rundown.describers) and not _is_exiting
        if wanted and _server is None:
            _server = _start_server()
        if not wanted and _server is not None:
            retired, _server = _server, None
            sockets.remove(retired.path)
    if retired is not None:
        retired.worker.stop(_STOP_PATIENCE)


def close_for_exit() -> None:
    """A daemon thread may go on opening sessions, whose socket nobody would remove."""
    global _is_exiting
    _is_exiting = True
    follow_sessions()


def reset_in_child() -> None:
    """Let go of the parent's socket without removing it, and listen on a new one."""
    global _server
    if _server is not None:
        _server.close_descriptors()
        _server = None
    follow_sessions()


def _start_server() -> _Server | None:
    global _has_warned
    switch = os.environ.get("EPKIT_DIAGNOSTICS", "").strip().lower()
    if not sockets.SUPPORTED or switch in ("0", "off", "false", "no"):
        return None
    failures = []
    for directory in sockets.directories():
        try:
            server = _Server(directory)
        except OSError as error:
            reraise_interruption()
            failures.append(str(error))
        else:
            server.worker.start()
            return server
    if not _has_warned:
        _has_warned = True
        core_logger.warning(
            "`epkit trace` cannot reach this process: %s. Set EPKIT_DIAGNOSTICS_DIR to a private "
            "directory, or EPKIT_DIAGNOSTICS=0.",
            "; ".join(failures),
        )
    return None
