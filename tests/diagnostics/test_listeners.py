import json
import threading

import pytest

import epkit
from epkit._events.bus import QUEUE_CAPACITY
from epkit.diagnostics import listen
from epkit.sdk import events, get_logger, hookimpl
from tests.diagnostics.support import FEEDS, Recorder, open_session, wait_until
from tests.systems import ON_WINDOWS


def test_a_listener_follows_a_session_from_another_thread(chip):
    class Watcher(Recorder):
        @hookimpl
        def epkit_event(self, event):
            self.events.append(event)
            self.thread = threading.current_thread()

        @hookimpl
        def epkit_unlisten(self):
            self.events.append("end")

    watcher = Watcher()
    with listen(watcher), open_session() as session:
        session.run(None, FEEDS)
    (created,) = watcher.of(events.SessionState)
    (run,) = watcher.of(events.RunFinished)
    assert created.description["placement"]["counts"] == {"chip": 2, "plain": 2}
    assert (run.session, run.providers) == (created.session, ("chip", "plain"))
    assert run.thread == threading.get_native_id()
    assert watcher.thread is not threading.current_thread()
    assert watcher.of(events.KernelsFinished) == []
    assert isinstance(watcher.events[-2], events.SessionEnded)
    assert watcher.events[-1] == "end"


def test_a_stuck_listener_stops_no_run_and_learns_what_it_missed(session):
    entered, released = threading.Event(), threading.Event()

    class Stuck(Recorder):
        @hookimpl
        def epkit_event(self, event):
            entered.set()
            released.wait()
            self.events.append(event)

    stuck = Stuck(events.Interest(log_level=10))
    with listen(stuck):
        try:
            get_logger("chip").debug("first")
            assert entered.wait(60)
            for _ in range(QUEUE_CAPACITY):
                get_logger("chip").debug("filler")
            for _ in range(10):
                session.run(None, FEEDS)  # Each logs one line.
        finally:
            released.set()
            wait_until(lambda: stuck.of(events.EventsDropped))
    assert [event.count for event in stuck.of(events.EventsDropped)] == [10]


def test_a_failing_listener_is_reported_once_and_harms_no_other(session, caplog):
    class Failing:
        @hookimpl
        def epkit_event(self):
            raise KeyError("oops")

    recorder = Recorder()
    with listen(recorder), listen(Failing()):
        for _ in range(3):
            session.run(None, FEEDS)
    assert len(recorder.of(events.RunFinished)) == 3
    assert len([message for message in caplog.messages if "'Failing' failed" in message]) == 1


class Misspelt:
    @hookimpl
    def epkit_events(self, event): ...


@pytest.mark.parametrize(
    ("listener", "reason"),
    [
        ("nonesuch", "No listener is named 'nonesuch'"),
        (object(), "has no epkit_event"),
        (Misspelt(), "epkit_events"),
        (Recorder(events.Interest(profile=7)), "not a ProfileLevel"),
    ],
)
def test_a_bad_listener_is_a_clear_error(listener, reason):
    with pytest.raises(epkit.InvalidOption, match=reason):
        listen(listener)


PLUGIN = """
import json, os, sys
from epkit.sdk import events, hookimpl

@hookimpl
def epkit_event(event):
    if isinstance(event, events.RunFinished):
        print(json.dumps({"run in": os.getpid()}), file=sys.stderr, flush=True)
"""


def test_an_installed_listener_runs_only_when_named_and_follows_a_fork(start_service, tmp_path):
    (tmp_path / "counting.py").write_text(PLUGIN)
    (tmp_path / "broken.py").write_text("raise ImportError('no vendor library')")
    metadata = tmp_path / "listeners-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: listeners\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[epkit.listeners]\ncounting = counting\nbroken = broken\n"
    )
    unasked = start_service(PYTHONPATH=str(tmp_path))
    unasked.exit()
    assert unasked.errors() == ""

    asked = start_service(PYTHONPATH=str(tmp_path), EPKIT_LISTENERS="broken,counting")
    assert ON_WINDOWS or asked("fork_and_exit", 2) == 0
    asked.exit()
    complaint, *lines = asked.errors().splitlines()
    assert "'broken' cannot be loaded: ImportError('no vendor library')" in complaint
    in_parent = [json.loads(line)["run in"] == asked.pid for line in lines]
    assert sorted(in_parent) == ([True] if ON_WINDOWS else [False, False, True])
