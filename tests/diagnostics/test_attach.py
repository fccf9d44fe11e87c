import json
import logging
import os
import re
import signal
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from epkit.diagnostics import AttachError, Attachment, ProfileLevel, attach, processes
from epkit_diagnostics import _addresses as addresses
from epkit_diagnostics._channel import MAX_CLIENTS
from epkit_tools.cli import main
from tests.diagnostics.support import named, wait_until
from tests.systems import ON_WINDOWS, needs_fork, needs_modes, not_on_windows

UNTOUCHED = {"log": logging.WARNING, "profile": ProfileLevel.OFF}
EVERYTHING = {"log_level": logging.DEBUG, "profile": ProfileLevel.KERNELS}


def pids():
    return [process.pid for process in processes(timeout=30)]


def start_trace(*arguments):
    """A tracer that gets Ctrl-C when its input ends. Windows cannot send that to one process."""
    program = """if True:
        import os, signal, sys, threading
        from epkit_tools.cli import main

        def interrupt():
            os.read(0, 1)
            signal.raise_signal(signal.SIGINT)

        import epkit.diagnostics  # On Windows, numpy cannot load while the input is being read.
        threading.Thread(target=interrupt, daemon=True).start()
        sys.exit(main())"""
    command = [sys.executable, "-c", program, "trace", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def ends(socket_directory):
    """The client's end of a connection, and the listener's."""
    with closing(addresses.listen_in(str(socket_directory))) as listener:
        ((_, path),) = addresses.addresses_in(str(socket_directory))
        with closing(addresses.connect(path, 30)) as client, closing(listener.accept()) as server:
            listener.withdraw()
            yield client, server


def test_story_a_live_process_is_traced_without_a_restart(service, tmp_path):
    service("run", 3)
    path = tmp_path / "trace.json"
    with start_trace(service.pid, "--level", "verbose", "--profile", "-o", path) as tracer:
        try:
            rundown = tracer.stdout.readline() + tracer.stdout.readline()
            assert service("levels") == {"log": logging.DEBUG, "profile": ProfileLevel.KERNELS}
            service("run", 2)
        finally:
            tracer.stdin.close()
        output = rundown + tracer.stdout.read()
    assert tracer.returncode == 0
    assert "nodes: 2 on chip, 2 on plain" in output
    assert "chip refused 1: it has no Abs unit" in output
    assert output.count("DEBUG epkit.provider.chip: queue 3 is stalled") == 2
    assert "Relu+Neg" in output
    events = json.loads(path.read_text())
    assert len(named(events, "relu0_kernel_time")) == len(named(events, "epkit.provider.chip")) == 2
    assert service("levels") == UNTOUCHED
    assert service.errors() == ""


def test_ps_and_the_rundown_tell_of_a_failover_long_past(service, capsys):
    service("fail_over")
    assert main(["ps", "--json"]) == 0
    (process,) = json.loads(capsys.readouterr().out)["processes"]
    assert process["pid"] == service.pid
    assert process["sessions"][0]["stats"]["chip"]["failovers"] == 1
    assert main(["ps"]) == 0
    assert "plain 4" in capsys.readouterr().out
    assert main(["trace", str(service.pid), "--seconds", "0"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "FAILOVER" in line]
    assert line.startswith("earlier")
    assert "chip is lost, plain took over" in line
    assert "fell off the bus" in line


def test_listeners_overlap_at_different_levels(service):
    with attach(service.pid, log_level=logging.INFO, profile=ProfileLevel.RUNS) as light:
        deep = attach(service.pid, **EVERYTHING)
        service("run", 1)
        assert {"Log", "Node", "Session"} <= {event["cat"] for event in deep.detach()}
        assert service("levels") == {"log": logging.INFO, "profile": ProfileLevel.RUNS}
        assert {event["cat"] for event in light.detach()} == {"Copy", "Partition", "Session"}
    assert service("levels") == UNTOUCHED


def test_200_attachments_change_no_result_and_leak_nothing(service):
    idle = service("resources")
    service("serve", 4)
    traced_runs = 0
    for _ in range(200):
        attachment = attach(service.pid, **EVERYTHING)
        service("run", 1)
        traced_runs += len(named(attachment.detach(), "model_run"))
    outcome = service("stop_serving")
    assert outcome["wrong"] == 0
    assert outcome["right"] >= traced_runs > 200
    assert service("levels") == UNTOUCHED
    wait_until(lambda: service("resources") == idle)
    assert service.errors() == ""


def test_a_stopped_and_then_killed_tracer_stops_nothing(service):
    with start_trace(service.pid, "--profile") as tracer:
        try:
            tracer.stdout.readline()
            # The tracer stops once its output is full. This is far more than the buffers hold.
            assert service("run", 2000) == {"right": 2000, "wrong": 0}
            assert pids() == [service.pid]
        finally:
            tracer.kill()
    wait_until(lambda: service("levels") == UNTOUCHED)
    assert service.errors() == ""


@needs_fork
def test_a_forked_child_has_a_socket_of_its_own(service, socket_directory):
    (parents,) = socket_directory.iterdir()
    with attach(service.pid, **EVERYTHING) as attachment:
        forked = service("fork", 5)
        assert forked["warnings"] == []
        wait_until(lambda: pids() == sorted([service.pid, forked["pid"]]))
        assert service("fork_and_exit", 1) == 0
        service("run", 1)
        assert [run["pid"] for run in named(attachment.detach(), "model_run")] == [service.pid]
    assert parents.exists()
    assert len(list(socket_directory.iterdir())) == 2


@needs_fork
def test_no_thread_of_ours_is_alive_during_a_fork():
    """What Python 3.12 warns about, checked on every version."""
    program = """
import os, threading
os.register_at_fork(before=lambda: print(threading.active_count(), flush=True))
from tests.diagnostics import support
support.register()
with support.open_session() as session, session.profile():
    print(threading.active_count(), flush=True)
    if os.fork() == 0:
        os._exit(0)
    print(threading.active_count())
"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert output.split() == ["3", "1", "3"]


def test_the_socket_is_private_and_lives_as_long_as_the_sessions(service, socket_directory):
    assert ON_WINDOWS or stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
    with attach(service.pid) as attachment:
        service("close")
        assert [event["name"] for event in attachment.events()][-1] == "session_ended"
    assert list(socket_directory.iterdir()) == []
    with pytest.raises(AttachError, match="holds no epkit session"):
        attach(service.pid)
    service("enable_profiling", str(socket_directory.parent / "trace"))
    assert pids() == [service.pid]
    service.exit()
    assert list(socket_directory.iterdir()) == []


@not_on_windows("Windows itself removes the file of a pipe, as the next test shows")
def test_stale_sockets_are_cleared_by_the_next_process_and_by_ps(start_service, socket_directory):
    for _ in range(2):
        service = start_service()
        service.process.kill()
        service.process.wait()
        assert [pid for pid, _ in addresses.addresses_in(str(socket_directory))] == [service.pid]
    assert pids() == []
    assert list(socket_directory.iterdir()) == []


def test_a_killed_process_is_not_listed(service, socket_directory):
    service.process.kill()
    wait_until(lambda: pids() == [])
    assert list(socket_directory.iterdir()) == []


def test_a_listener_that_never_answers_is_listed_with_its_problem(socket_directory):
    with closing(addresses.listen_in(str(socket_directory))) as listener:
        problems = [process.problem for _ in range(2) for process in processes(timeout=0.1)]
        listener.withdraw()
    assert "did not answer" in problems[0]
    assert problems[1]


def test_one_client_too_many_is_turned_away_until_another_leaves(service):
    attachments = [attach(service.pid) for _ in range(MAX_CLIENTS)]
    with pytest.raises(AttachError, match="too many clients"):
        attach(service.pid)
    for attachment in attachments:
        attachment.detach()
    assert pids() == [service.pid]


def test_the_channel_can_be_switched_off(start_service, socket_directory, capsys):
    service = start_service(EPKIT_DIAGNOSTICS="0")
    assert not socket_directory.exists()
    assert main(["trace", str(service.pid)]) == 1
    assert "EPKIT_DIAGNOSTICS=0" in capsys.readouterr().err


@needs_modes
def test_a_directory_open_to_others_is_not_used(start_service, socket_directory):
    socket_directory.mkdir()
    socket_directory.chmod(0o755)
    service = start_service()
    assert service("run", 1) == {"right": 1, "wrong": 0}
    assert list(socket_directory.iterdir()) == []
    assert "is open to other users" in service.errors()


@needs_modes
def test_a_link_is_not_a_private_directory(tmp_path):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(OSError, match="is a link"):
        addresses.listen_in(str(tmp_path / "link"))


@not_on_windows("test_pipes.py has this for pipes")
def test_both_ends_refuse_another_user(service, socket_directory, monkeypatch):
    (path,) = socket_directory.iterdir()
    service("pretend_to_be_another_user")
    with pytest.raises(AttachError, match="hung up"):
        attach(service.pid)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(AttachError, match="belongs to another user"):
        Attachment(service.pid, addresses.connect(str(path), 30), {}, 30)


def test_bad_requests_get_an_error_and_change_nothing(service, socket_directory):
    (path,) = socket_directory.iterdir()
    for request, reason in [
        (b"\x80\x04N.\n", "decode"),
        (b"[]\n", "JSON object"),
        (b"[" * 4000 + b"\n", "recursion|Expecting"),
        (b" " * 5000, "at most 4096 bytes"),
        (b'{"version": 2}\n', "version 1"),
        (b'{"version": 1, "log_level": "DEBUG"}\n', "log_level"),
        (b'{"version": 1, "profile": 3}\n', "profile"),
    ]:
        with closing(addresses.connect(str(path), 30)) as connection:
            assert connection.send(request) == len(request)
            assert re.search(reason, json.loads(connection.receive(4096, 30))["error"])
    assert service("levels") == UNTOUCHED
    assert pids() == [service.pid]


@pytest.mark.parametrize(
    ("greeting", "event", "field"),
    [
        ({"command": None}, {}, "greeting.command"),
        ({"rundown": "1"}, {}, "greeting.rundown"),
        ({}, {"cat": 7}, "event.cat"),
        ({}, {"args": {"session": 1, "time": 0}}, "event.args.level"),
        (
            {},
            {"name": "session_ended", "cat": "State", "args": {"session": 1, "time": 1e300}},
            "time",
        ),
    ],
)
def test_a_message_with_a_bad_field_is_an_error_that_names_it(greeting, event, field, ends):
    arguments = {"session": None, "time": 0, "level": "INFO", "message": ""}
    messages = [
        {"version": 1, "command": [], "rundown": 1} | greeting,
        {"cat": "Log", "name": "epkit", "ph": "i", "args": arguments} | event,
    ]
    ours, theirs = ends
    theirs.send("".join(f"{json.dumps(each)}\n" for each in messages).encode())
    with pytest.raises(AttachError, match=f"bad .*{field}"):
        Attachment(os.getpid(), ours, {}, timeout=30)


@not_on_windows("Windows has no SIGSTOP")
def test_a_stopped_process_is_listed_with_its_problem(service):
    service.process.send_signal(signal.SIGSTOP)
    os.waitpid(service.pid, os.WUNTRACED)
    (process,) = processes(timeout=0.1)
    assert (process.pid, process.sessions) == (service.pid, ())
    assert "did not answer" in process.problem
