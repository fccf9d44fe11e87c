"""One program, pool and arena list under many threads. `make races` runs this under TSan."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cpu_testing import assert_same, cpu_session, normal, text_model
from onnx import numpy_helper

import epkit
from tests.systems import needs_fork

THREADS = 4
LENGTHS = (1, 17, 96, 200)
WIDTH = 96

BLOCK = """g (float[N, 96] x, int64[N] rows, int64 trips) => (float y, float pooled) {
    picked = Gather (x, rows)
    projected = MatMul (picked, w)
    turned = Transpose (projected)
    scores = MatMul (projected, turned)
    weights = Softmax (scores)
    mixed = MatMul (weights, x)
    normed = LayerNormalization (mixed, gain)
    y = Loop (trips, "", normed) <body = b (i, c, v) => (c, u) {
        again = MatMul (v, w)
        u = Tanh (again)
    }>
    axes = Constant <value_ints = [0, 1]> ()
    image = Unsqueeze (y, axes)
    features = Conv <pads = [1, 1, 1, 1]> (image, filters)
    pooled = GlobalAveragePool (features)
}"""


def block():
    model = text_model(BLOCK)
    weights = {"w": normal(WIDTH, WIDTH) / 10, "gain": normal(WIDTH), "filters": normal(8, 1, 3, 3)}
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def feeds(length, trips=2):
    rows = np.arange(length)[::-1].copy()
    return {"x": normal(length, WIDTH), "rows": rows, "trips": np.array(trips)}


@pytest.fixture(scope="module")
def check():
    """Checks runs of several lengths against what one thread computes alone."""
    with cpu_session(block(), threads=1) as alone:
        expected = {length: alone.run(None, feeds(length)) for length in LENGTHS}

    def check(session, options=None):
        for length in LENGTHS:
            assert_same(session.run(None, feeds(length), options), expected[length], 1e-4)

    return check


@pytest.fixture
def session():
    with cpu_session(block()) as opened:
        yield opened


def beside_runs(check, session, disturb, times=8):
    """Call `disturb` while other threads keep running the session."""
    started, finished = threading.Barrier(THREADS), threading.Event()

    def keep_running():
        started.wait()
        check(session)
        while not finished.is_set():
            check(session)

    with ThreadPoolExecutor(THREADS - 1) as threads:
        running = [threads.submit(keep_running) for _ in range(THREADS - 1)]
        try:
            started.wait()
            for _ in range(times):
                disturb()
        finally:
            finished.set()
    for each in running:
        each.result()


def test_runs_share_a_program_while_its_arenas_are_given_back(check, session):
    shrinking = epkit.RunOptions()
    shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    beside_runs(check, session, lambda: check(session, shrinking))


def test_cancelling_a_run_leaves_the_others_alone(check, session):
    def cancel_an_endless_run():
        options = epkit.RunOptions()
        timer = threading.Timer(0.02, setattr, (options, "terminate", True))
        timer.start()
        with pytest.raises(epkit.Cancelled):
            session.run(None, feeds(200, trips=2**62), options)
        timer.join()

    cancel_an_endless_run()  # With the pool to itself.
    beside_runs(check, session, cancel_an_endless_run)


def test_a_fault_on_every_thread_of_a_job_leaves_the_pool_usable(check, session):
    bad = feeds(4000) | {"rows": np.full(4000, 4000)}

    def fail():
        with pytest.raises(epkit.InvalidInput, match="4000"):
            session.run(None, bad)

    fail()
    beside_runs(check, session, fail)


def test_profiles_begin_and_end_in_the_middle_of_runs(check, session):
    def profile():
        with session.profile() as recorded:
            check(session)
        assert recorded.summary().runs >= len(LENGTHS)
        assert recorded.summary().operators

    beside_runs(check, session, profile)


def test_programs_are_built_and_closed_in_the_middle_of_runs(check, session):
    thread_counts = itertools.cycle([2, 0, 3])

    def build():
        session.set_providers(["cpu"])
        with cpu_session(block(), threads=next(thread_counts)) as another:
            check(another)

    beside_runs(check, session, build)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_pool_stops_for_a_fork_and_starts_again(check, session):
    def fork():
        if (pid := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        check(session)

    fork()
    fork()
    beside_runs(check, session, fork)
