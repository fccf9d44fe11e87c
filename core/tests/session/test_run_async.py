import queue
import threading

import pytest

import epkit
from core.tests.support import Host, floats, model
from epkit._api import async_runs
from tests.processes.children import python
from tests.systems import needs_fork

NEG = model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
X = {"x": floats(1)}
PATIENCE = 30
THREADS = 2


class Answers(queue.Queue):
    """A callback that keeps what it gets."""

    def __call__(self, results, tag, error):
        self.put((tag, error or results[0].item()))

    def take(self, count):
        return dict(self.get(timeout=PATIENCE) for _ in range(count))


@pytest.fixture
def answers():
    return Answers()


@pytest.fixture
def host(register, monkeypatch):
    """Its runs wait until `gate` is set."""
    monkeypatch.setattr(async_runs, "MAX_THREADS", THREADS)
    host = Host(concurrent=True)
    host.gate = threading.Event()
    host.before_run = lambda partition: host.gate.wait(PATIENCE)
    register("host", host)
    yield host
    host.gate.set()


@pytest.fixture
def session(host):
    return epkit.InferenceSession(NEG, providers=["host"])


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "epkit-run"}


def test_results_and_errors_go_to_the_callback(session, host, answers):
    host.gate.set()
    session.run_async(["y"], X, answers, "named")
    session.run_async("", X, answers, "all")
    session.run_async(None, {}, answers, "unfed")
    session.run_async(None, X, answers, "options", run_options=3)
    found = answers.take(4)
    assert (found["named"], found["all"]) == (-1, -1)
    assert "lack" in found["unfed"]
    assert "run_options" in found["options"]


def test_a_burst_takes_few_threads_and_they_end(session, host, answers):
    before, feeds = workers(), {}
    for index in range(40):
        feeds["x"] = floats(index)
        session.run_async(None, feeds, answers, index)
    started = workers() - before
    assert len(started) == THREADS
    host.gate.set()
    assert answers.take(40) == {index: -index for index in range(40)}
    for thread in started:
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_closing_lets_queued_runs_end_and_refuses_later_ones(session, host, answers):
    for index in range(5):
        session.run_async(None, X, answers, index)
    session.close()
    session.run_async(None, X, answers, "late")
    host.gate.set()
    assert answers.take(6) == dict.fromkeys(range(5), -1) | {"late": "the session is closed"}
    for thread in workers():
        thread.join(PATIENCE)
    assert host.log == ["open", *["run"] * 5, "close executable", "close state"]


def test_a_queued_run_can_be_terminated(session, host, answers):
    options = epkit.RunOptions()
    for index in range(THREADS):
        session.run_async(None, X, answers, index)
    session.run_async(None, X, answers, "queued", options)
    options.terminate = True
    host.gate.set()
    assert "terminate" in answers.take(THREADS + 1)["queued"]
    assert host.counts["run"] == THREADS


def test_every_callback_may_wait_for_a_run_of_its_own(session, host, answers):
    def again(results, index, error):
        inner = Answers()
        session.run_async(None, {"x": results[0]}, inner, index)
        answers.put(inner.get(timeout=PATIENCE))

    for index in range(6):
        session.run_async(None, X, again, index)
    host.gate.set()
    assert answers.take(6) == dict.fromkeys(range(6), 1)


def test_a_callback_may_close_the_session(session, host, answers):
    host.gate.set()
    session.run_async(None, X, lambda *answer: (session.close(), answers(*answer)), "tag")
    assert answers.take(1) == {"tag": -1}
    assert host.log[-1] == "close state"


def test_a_callback_that_raises_is_reported_and_costs_no_thread(
    session, host, answers, monkeypatch
):
    reports = queue.Queue()
    monkeypatch.setattr(threading, "excepthook", lambda report: reports.put(report.exc_type))
    for _ in range(THREADS):
        session.run_async(None, X, lambda *answer: 1 / 0, None)
    session.run_async(None, X, answers, "last")
    host.gate.set()
    assert answers.take(1) == {"last": -1}
    assert [reports.get(timeout=PATIENCE) for _ in range(THREADS)] == [ZeroDivisionError] * THREADS


@needs_fork
def test_queued_runs_end_before_the_exit_and_in_the_parent_alone():
    script = """if True:
        import os, threading, warnings
        import epkit
        from core.tests.session.test_run_async import NEG, X
        from core.tests.support import Host

        warnings.simplefilter("ignore", DeprecationWarning)
        host, gate = Host(concurrent=True), threading.Event()
        host.before_run = lambda partition: gate.wait()
        epkit.register_provider("host", host)
        session = epkit.InferenceSession(NEG, providers=["host"])

        def say(results, word, error):
            os.write(1, word)

        for _ in range(20):
            session.run_async(None, X, say, b"p")
        if os.fork() == 0:
            host.before_run = lambda partition: None
            session.run_async(None, X, say, b"c")
        else:
            os.wait()
            never = (None, X, lambda *answer: threading.Event().wait(), None)
            daemon = threading.Thread(target=session.run_async, args=never, daemon=True)
            daemon.start()
            daemon.join()
            threading.Timer(0.05, gate.set).start()"""
    assert python("-c", script) == "c" + "p" * 20
