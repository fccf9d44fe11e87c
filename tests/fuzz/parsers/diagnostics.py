"""Damaged traces, and damaged talk at both ends of the attach channel.

The only sockets are those of this process, in a folder of its own.
"""

import contextlib
import io
import json
import logging
import os
import socket
import threading

import epkit
from epkit._events.bus import bus
from epkit.diagnostics import ProfileLevel, attach, read_trace, summarize
from epkit_diagnostics import _addresses as addresses
from epkit_tools.cli import main
from tests.diagnostics import support
from tests.fuzz.parsers.mutations import damage_bytes, damage_json

_TIMEOUT = 60
_NO_SUCH_PID = 999_999_999


def _line(value):
    return json.dumps(value).encode() + b"\n"


def _conversation():
    """The greeting and the events that a real process sends, one of each kind at least."""
    chip = support.register()
    everything = {"log_level": logging.DEBUG, "profile": ProfileLevel.KERNELS}
    with support.open_session() as session:
        attachment = attach(os.getpid(), timeout=_TIMEOUT, **everything)
        session.run(None, support.FEEDS)
        chip.failure = epkit.DeviceError("too hot")
        session.run(None, support.FEEDS)
        support.open_session().close()
        events = [*attachment.rundown, *attachment.detach()]
    for name in ("chip", "plain"):
        epkit.unregister_provider(name)
    greeting = {"version": 1, "command": ["python", "app.py"], "rundown": len(attachment.rundown)}
    return greeting, events


def _command(*arguments):
    """Run the command line, whose output must be fit for a terminal that takes UTF-8."""
    terminal = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        status = main(list(map(str, arguments)))
    return "refused" if status else "accepted"


def traces(folder):
    """Reading and summing up, also by `epkit profile`. A file that was cut gives its beginning."""
    _, events = _conversation()
    path = folder / "trace.json"

    def encoded(events):
        return b"[\n" + b",\n".join(_line(event).strip() for event in events) + b"\n]\n"

    def trial(rng):
        roll, data = rng.random(), encoded(events)
        if roll < 0.1:
            data = data[: rng.randrange(1, len(data))]
            path.write_bytes(data)
            found = list(read_trace(path))
            assert found == events[: len(found)]
            assert len(found) >= data.count(b",\n")
            return None
        damaged = [damage_json(rng, each) if rng.random() < 0.1 else each for each in events]
        path.write_bytes(damage_bytes(rng, data) if roll < 0.4 else encoded(damaged))
        json.dumps(summarize(read_trace(path)).to_dict(), allow_nan=False)
        return _command("profile", path) if rng.random() < 0.3 else None

    return trial


def requests(folder):
    """A process answers in JSON or hangs up, is then as it was, and serves the next client."""
    model = support.chain().SerializeToString()
    intact = {"version": addresses.PROTOCOL_VERSION, "log_level": logging.DEBUG, "profile": 2}
    sessions = []

    def trial(rng):
        if not sessions:  # Here, so that the process which runs the trials is the one that listens.
            sessions.append(epkit.InferenceSession(model, providers=["cpu"]))
        (directory,) = addresses.directories()
        (path,) = [path for pid, path in addresses.addresses_in(directory) if pid == os.getpid()]
        request = rng.choice([damage_bytes(rng, _line(intact)), _line(damage_json(rng, intact))])
        answer = b""
        connection = addresses.connect(path, _TIMEOUT)._socket
        with connection, contextlib.suppress(ConnectionError):
            cut = rng.randint(0, len(request))
            connection.sendall(request[:cut])
            connection.sendall(request[cut:])
            connection.shutdown(socket.SHUT_WR)
            while data := connection.recv(1 << 16):
                answer += data
        messages = [json.loads(line) for line in answer.splitlines()]
        try:
            with attach(os.getpid(), timeout=_TIMEOUT) as attachment:
                assert len(attachment.sessions) == 1
        except epkit.Error as error:
            raise AssertionError("the channel has stopped") from error
        assert not bus.subscriptions
        return "accepted" if messages and "error" not in messages[0] else "refused"

    return trial


def replies(folder):
    """`attach`, `epkit ps` and `epkit trace`, facing a process that talks nonsense."""
    greeting, events = _conversation()
    commands = [["ps"], ["ps", "--json"], ["trace", _NO_SUCH_PID, "--profile"]]
    commands += [["trace", _NO_SUCH_PID, "--json", "-o", folder / "trace.json"]]

    def trial(rng):
        messages = [greeting, *events]
        at = rng.choice([0, 2, rng.randrange(len(messages))])
        messages[at] = damage_json(rng, messages[at])
        reply = b"".join(map(_line, messages))
        if rng.random() < 0.25:
            reply = damage_bytes(rng, b"".join(map(_line, [greeting, *events])))
        with _process_that_says(reply, folder):
            if rng.random() < 0.5:
                return _command(*rng.choice(commands))
            with attach(_NO_SUCH_PID, timeout=_TIMEOUT) as attachment:
                assert all(isinstance(word, str) for word in attachment.command)
                assert all(isinstance(session, dict) for session in attachment.sessions)
                summarize([*attachment.rundown, *attachment.events()])
        return None

    return trial


@contextlib.contextmanager
def _process_that_says(reply, folder):
    def serve():
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
            connection.recv(addresses.MAX_REQUEST_SIZE)
            connection.sendall(reply)

    path = folder / f"{_NO_SUCH_PID}-00000000.sock"
    path.unlink(missing_ok=True)
    usual, os.environ["EPKIT_DIAGNOSTICS_DIR"] = os.environ["EPKIT_DIAGNOSTICS_DIR"], str(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield
        finally:
            os.environ["EPKIT_DIAGNOSTICS_DIR"] = usual
