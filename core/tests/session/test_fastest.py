"""The policy "fastest". Providers spend time on a made-up clock, so nothing is really timed."""

import gc
import pickle
import threading

import pytest

import epkit
import epkit.cache
from core.tests.support import Accelerator, Flaky, Host, floats, model
from epkit._runtime import timing
from epkit._runtime.engine import Engine

X = {"x": floats(1, -2)}
# The chips take everything but Neg, which cuts the model into these four partitions.
CHAIN = model("""
    chain (float[n] x) => (float[n] y) {
        [a] a1 = Abs (x)
        [cut1] a2 = Neg (a1)
        [b] b1 = Exp (a2)
        [cut2] b2 = Neg (b1)
        [c] c1 = Abs (b2)
        [cut3] c2 = Neg (c1)
        [d] y = Exp (c2)
    }""")
OPS = ["Abs", "Exp"]


class Clock:
    """Each thread's own, so that the user's runs do not count in the measurements."""

    def __init__(self):
        self.local = threading.local()

    def __call__(self):
        return getattr(self.local, "now", 0.0)

    def spend(self, milliseconds):
        self.local.now = self() + milliseconds / 1000

    def charge(self, provider, *, call=0, **by_op):
        provider.before_run = lambda partition: self.spend(
            call + sum(by_op.get(node.op, 1) for node in partition.nodes)
        )
        return provider


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", clock := Clock())
    return clock


@pytest.fixture
def host(register, clock):
    return register("host", clock.charge(Host(), call=1, Abs=10, Exp=10))


def fastest(providers, source=CHAIN, *, options=None, **arguments):
    options = options or epkit.SessionOptions()
    options.placement_policy = "fastest"
    return epkit.InferenceSession(source, options, providers, **arguments)


def settled(session, feeds=X):
    (before,) = session.run(None, feeds)
    assert session.wait_for_placement()
    assert session.run(None, feeds)[0] == pytest.approx(before)
    return {node.name for node in session.placement.nodes if node.provider == "chip"}


def test_the_default_is_the_order_of_the_list(register, clock, host):
    register("chip", clock.charge(Host(OPS), call=100))
    session = epkit.InferenceSession(CHAIN, providers=["chip", "host"])
    assert settled(session) == {"a", "b", "c", "d"}


@pytest.mark.parametrize("strict", [False, True])
def test_a_slow_provider_loses_everything_and_that_is_no_fallback(register, clock, host, strict):
    chip = register("chip", clock.charge(Host(OPS), call=100))
    session = fastest(["chip", "host"], strict=strict)
    assert not session.wait_for_placement()
    assert session.placement.counts == {"chip": 4, "host": 3}
    assert settled(session) == set()
    assert session.last_run.providers == ("host",)
    assert len(session.placement.partitions) == 1
    assert [move.nodes for move in session.placement.moves] == [("a",), ("b",), ("c",), ("d",)]
    assert session.placement.moves[0].reason == (
        "alone, with its copies, it takes 101.000 ms on chip and 11.000 ms on host; "
        "the model takes 44.000 ms, not 410.000 ms"
    )
    assert "measured to be faster" in session.placement.node("a").refusals[0].reason
    assert session.stats["chip"].runs == 1
    assert chip.counts["close executable"] == len(chip.compiled)
    assert epkit.Placement.from_dict(session.placement.to_dict()) == session.placement


def test_a_provider_keeps_the_partitions_on_which_it_is_faster(register, clock, host):
    register("chip", clock.charge(Host(OPS), Abs=30, Exp=1))
    assert settled(fastest(["chip", "host"])) == {"b", "d"}


def test_a_partition_that_wins_alone_still_moves_if_its_cut_costs_more(register, clock):
    register("host", clock.charge(Host(), call=8, Abs=1, Exp=50))
    register("chip", clock.charge(Host(OPS), Abs=7, Exp=1))
    assert settled(fastest(["chip", "host"])) == {"b", "d"}


def test_copies_count(register, clock, host):
    chip = register("chip", clock.charge(Accelerator(OPS)))
    assert settled(fastest(["chip", "host"])) == {"a", "b", "c", "d"}
    chip.before_download = lambda: clock.spend(50)
    options = epkit.SessionOptions(enable_compile_cache=False)
    assert settled(fastest(["chip", "host"], options=options)) == set()


def test_nodes_move_to_the_best_of_several(register, clock, host):
    register("slow", clock.charge(Host(OPS), call=100))
    register("chip", clock.charge(Host(["Exp", "Neg"])))
    session = fastest(["slow", "chip", "host"])
    assert settled(session) >= {"b", "d"}
    assert set(session.placement.counts) == {"chip", "host"}


def test_nothing_moves_to_a_provider_that_is_not_listed(register, clock):
    register("chip", clock.charge(Host(), call=100))
    assert len(settled(fastest(["chip"]))) == 7


def test_pinned_nodes_stay(register, clock, host):
    register("chip", clock.charge(Host(OPS), call=100))
    options = epkit.SessionOptions()
    options.pin_nodes("chip", names=["c"])
    assert settled(fastest(["chip", "host"], options=options)) == {"c"}


def test_partitions_in_a_loop_move_too(register, clock, host):
    loop = model("""
        repeat (float[2] x) => (float[2] y) <int64 n = {3}> {
            y = Loop (n, , x) <body = step (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
                d = Identity (c)
                [inner] u = Abs (v)
                w = Neg (u)
            }>
        }""")
    register("chip", clock.charge(Host(OPS), call=100))
    session = fastest(["chip", "host"], loop)
    assert session.placement.node("inner").provider == "chip"
    assert settled(session) == set()


def test_runs_go_on_while_it_measures_on_a_copy_of_their_feeds(register, clock, host):
    chip = register("chip", Host(OPS))
    measuring, resume, seen = threading.Event(), threading.Event(), []

    def compute(partition, inputs):
        clock.spend(100)
        if threading.current_thread() is not threading.main_thread():
            measuring.set()
            assert resume.wait(30)
            seen.extend(array.tolist() for array in inputs if partition.nodes[0].name == "a")
        return Host.compute(chip, partition, inputs)

    chip.compute = compute
    session, x = fastest(["chip", "host"]), floats(1, -2)
    session.run(None, {"x": x})
    assert measuring.wait(30)
    x[:] = 0
    session.run(None, {"x": x})
    assert not session.wait_for_placement(timeout=0)
    resume.set()
    assert session.wait_for_placement()
    assert seen
    assert all(feed == [1, -2] for feed in seen)


def test_a_run_under_way_keeps_the_plan_that_is_swapped_out(register, clock, host):
    chip = register("chip", Host(OPS))
    session, swaps = fastest(["chip", "host"]), []
    in_second_run = threading.Event()

    def before_run(partition):
        clock.spend(100)
        if threading.current_thread() is not threading.main_thread():
            assert in_second_run.wait(30)
        elif session.last_run and not swaps:
            in_second_run.set()
            swaps.append(session.wait_for_placement())

    chip.before_run = before_run
    (first,) = session.run(None, X)
    assert session.run(None, X)[0] == pytest.approx(first)
    assert swaps == [True]
    assert session.last_run.providers == ("chip", "host")
    assert chip.counts["close executable"] == len(chip.compiled)


def test_the_choice_is_cached_for_the_same_providers_and_threads(register, clock, host):
    register("chip", clock.charge(Host(OPS), Abs=30, Exp=1))
    first = fastest(["chip", "host"])
    settled(first)
    for again in (fastest(["chip", "host"]), pickle.loads(pickle.dumps(first))):
        assert again.wait_for_placement()
        assert again.placement == first.placement
    assert "placement" in [entry.kind for entry in epkit.cache.entries()]
    one_thread = epkit.SessionOptions(intra_op_num_threads=1)
    assert not fastest(["chip", "host"], options=one_thread).wait_for_placement()
    assert not fastest(["chip", "cpu"]).wait_for_placement()
    assert epkit.InferenceSession(CHAIN, providers=["chip", "host"]).placement.counts["chip"] == 4


def test_a_device_that_fails_while_it_is_measured_gets_another_chance(register, clock, host):
    chip = register("chip", Flaky(OPS))

    def before_run(partition):
        clock.spend(100)
        if chip.fault and threading.current_thread() is not threading.main_thread():
            raise epkit.DeviceError("busy")

    chip.fault, chip.before_run = True, before_run
    session = fastest(["chip", "host"], options=epkit.SessionOptions(retry_delay=0))
    session.run(None, X)
    assert not session.wait_for_placement()
    chip.fault = None
    assert settled(session) == set()


def test_a_device_that_is_lost_before_the_search_leaves_runs_cheap(
    register, clock, host, monkeypatch
):
    chip = register("chip", Host(OPS))

    def fall_off(partition):
        raise epkit.DeviceLost("unplugged")

    chip.before_run = fall_off
    session = fastest(["chip", "host"])
    with pytest.warns(epkit.FallbackWarning, match="unplugged"):
        session.run(None, X)
    monkeypatch.delattr(Engine, "run")
    session.run(None, X)
    assert session.last_run.providers == ("host",)


def test_another_failure_is_logged_and_leaves_the_order(register, clock, host, caplog):
    chip = register("chip", clock.charge(Host(OPS), call=100))
    session = fastest(["chip", "host"])
    chip.before_compile = lambda partition: 1 / 0
    assert len(settled(session)) == 4
    assert "the list's order stays, since measuring failed" in caplog.text


def test_closing_stops_the_measuring_and_frees_everything(register, clock, host):
    chip = register("chip", Host(OPS))
    closed, threads = threading.Event(), []

    def before_run(partition):
        if threading.current_thread() is not threading.main_thread():
            threads.append(threading.current_thread())
            measuring.set()
            assert closed.wait(30)

    chip.before_run, measuring = before_run, threading.Event()
    session = fastest(["chip", "host"])
    session.run(None, X)
    assert measuring.wait(30)
    del session
    gc.collect()
    closed.set()
    threads[0].join(30)
    assert len(threads) <= 4
    assert chip.counts["close executable"] == len(chip.compiled)
    assert chip.log[-1] == "close state"


def test_partitions_can_be_timed_without_the_policy(register, clock, host):
    register("chip", clock.charge(Host(OPS), Abs=30, Exp=1))
    session = epkit.InferenceSession(CHAIN, providers=["chip", "host"])
    timings = [each for each in session.time_partitions(X) if each.provider == "chip"]
    assert [each.partitions for each in timings] == [(f"chip#{n}",) for n in (0, 2, 4, 6)]
    assert [each.seconds for each in timings] == pytest.approx([0.030, 0.001] * 2)
    assert [each.rival_seconds for each in timings] == pytest.approx([0.011] * 4)
    assert session.placement.counts["chip"] == 4


@pytest.mark.parametrize("policy", ["quickest", None, ["fastest"]])
def test_an_unknown_policy_is_refused(policy):
    with pytest.raises(epkit.InvalidOption, match="placement_policy must be one of"):
        epkit.InferenceSession(CHAIN, epkit.SessionOptions(placement_policy=policy))
