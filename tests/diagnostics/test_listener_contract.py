"""The parts of the contract that the channel and the profiler use, tried as a third party would."""

import gc
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import epkit
from epkit.diagnostics import listen, read_trace
from epkit.sdk import ProfileLevel, events, get_logger, hookimpl
from tests.diagnostics.support import FEEDS, Plain, named, open_session

RUNS = events.Interest(sessions=False, profile=ProfileLevel.RUNS)


class Lifecycle:
    def __init__(self):
        self.calls = []

    @hookimpl
    def epkit_session_opened(self, session):
        self.calls.append(("opened", session))

    @hookimpl
    def epkit_session_closed(self, session, explicit):
        self.calls.append(("closed" if explicit else "ended", session))


def test_lifecycle_hooks_are_called_at_once_and_need_no_thread(chip):
    gc.collect()
    lifecycle, threads = Lifecycle(), set(threading.enumerate())
    with listen(lifecycle):
        assert set(threading.enumerate()) <= threads
        closed, collected = open_session(), open_session()
        (_, first), (_, second) = lifecycle.calls
        closed.close()
        del collected
        gc.collect()
        assert lifecycle.calls[2:] == [("closed", first), ("ended", second)]
    assert chip.profile_levels == []


def test_a_failing_lifecycle_hook_harms_no_session(chip, caplog):
    class Failing:
        epkit_session_opened = epkit_session_closed = hookimpl(lambda self: 1 / 0)

    with listen(Failing()), open_session() as session:
        session.run(None, FEEDS)
    assert caplog.messages == ["The listener 'Failing' failed, and is not reported again."]


def test_queues_have_their_own_interests_and_close_with_their_listener(chip):
    lifecycle = Lifecycle()
    with open_session() as other:
        with listen(lifecycle) as control, open_session() as session:
            identity = lifecycle.calls[0][1]
            (state,) = control.rundown(identity)
            assert state.session == identity
            one = control.open_queue(RUNS, session=identity)
            every = control.open_queue(RUNS)
            logs = control.open_queue(events.Interest(sessions=False, log_level=logging.DEBUG))
            for each in (session, other):
                each.run(None, FEEDS)
            logs.close()
            assert chip.log_levels[-1] == logging.WARNING
            with pytest.raises(epkit.InvalidOption, match="not a ProfileLevel"):
                control.open_queue(events.Interest(profile=7))
        assert chip.profile_levels[-1] == ProfileLevel.OFF
    assert {event.session for event in one.take()} == {identity}
    assert len({event.session for event in every.take()}) == 2
    assert [event.message for event in logs.take()] == ["queue 3 is stalled"] * 2


def test_a_logger_keeps_the_class_that_the_application_gave_it():
    class Counting(logging.Logger):
        handled = 0

        def handle(self, record):
            self.handled += 1

    usual = logging.getLoggerClass()
    logging.setLoggerClass(Counting)
    try:
        logger = get_logger("counted")
    finally:
        logging.setLoggerClass(usual)
    epkit.register_provider("counted", Plain())
    epkit.unregister_provider("counted")
    with listen(Lifecycle()) as control:
        queue = control.open_queue(events.Interest(sessions=False, log_level=logging.DEBUG))
        logger.debug("for the listener")
        logger.error("for both")
    assert [event.message for event in queue.take()] == ["for the listener", "for both"]
    assert logger.handled == 1


def install(folder, distribution, entry_points):
    """Its metadata hides that of an installed distribution of the same name."""
    metadata = folder / f"{distribution}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(entry_points)


def python(folder, program):
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


PRELUDE = """
import epkit
from tests.diagnostics import support
support.register()
options = epkit.SessionOptions()
options.enable_profiling = True
"""

EAGER = """
from epkit.sdk import events, hookimpl

@hookimpl
def epkit_event(event):
    if isinstance(event, events.PhaseFinished):
        print(event.name)
"""


def test_a_default_listener_starts_unasked_and_a_broken_one_is_logged(tmp_path):
    (tmp_path / "eager.py").write_text(EAGER)
    install(tmp_path, "eager", "[epkit.default_listeners]\nbroken = absent\neager = eager\n")
    done = python(tmp_path, PRELUDE + "support.open_session(); support.open_session()")
    assert done.stdout.split().count("model_loading_array") == 2
    (complaint,) = done.stderr.splitlines()
    assert "'broken' cannot be loaded" in complaint


WITHOUT_DIAGNOSTICS = """
import sys, threading
session = support.open_session()
session.run(None, support.FEEDS)
assert "epkit_diagnostics" not in sys.modules and threading.active_count() == 1
reopen = lambda: support.open_session(None, options)
for start in (session.profile, session.start_profiling, reopen):
    try:
        start()
    except epkit.ProfileError as error:
        print(error)
assert session.end_profiling() == ""
"""


def test_without_the_library_a_session_runs_and_profiling_says_what_to_install(tmp_path):
    install(tmp_path, "epkit_diagnostics", "")
    done = python(tmp_path, PRELUDE + WITHOUT_DIAGNOSTICS)
    assert (done.stdout.count("pip install epkit-diagnostics"), done.stderr) == (3, "")
    assert list(tmp_path.glob("*.json")) == []


LATE = """
import atexit, os
os.environ["EPKIT_DIAGNOSTICS_DIR"] = "sockets"

@atexit.register  # Before epkit's own handler is, so it runs after that.
def late():
    global session
    session = support.open_session(None, options)
    session.run(None, support.FEEDS)
    print(session.end_profiling())
"""


@pytest.mark.parametrize("earlier", ["", "support.open_session()"])
def test_a_late_exit_handler_can_profile_and_leaves_no_socket(tmp_path, earlier):
    done = python(tmp_path, LATE + PRELUDE + earlier)
    assert len(named(read_trace(done.stdout.strip()), "model_run")) == 1
    assert list(tmp_path.glob("sockets/*")) == []
