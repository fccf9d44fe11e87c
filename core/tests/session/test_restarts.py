"""Devices that restart, and take all that was on them with them."""

import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import epkit
from core.tests.session.test_failover import AT_ONCE, CHAIN, NEVER, serve, serve_until
from core.tests.support import Accelerator, Host, floats
from epkit import sdk

pytestmark = pytest.mark.filterwarnings("ignore::epkit.errors.FallbackWarning")


class Restarting:
    """Whatever it opened or compiled before its last `restart` is dead.

    Attributes:
        cannot_open: The device has not come back yet.
    """

    life = 0
    cannot_open = False

    def restart(self):
        self.life += 1

    @sdk.hookimpl
    def epkit_open(self):
        self.log.append("open")
        if self.cannot_open:
            raise sdk.DeviceError("it is still down")
        return State(self)

    @sdk.hookimpl
    def epkit_compile(self, partition, state):
        state.check()
        return Executable(super().epkit_compile(partition), state)


class State:
    def __init__(self, provider):
        self.provider, self.life, self.executables = provider, provider.life, set()
        provider.log.append("opened")

    def check(self):
        if self.life != self.provider.life:
            self.provider.log.append("dead handle")
            raise sdk.DeviceRestarted("the watchdog bit")

    def close(self):
        self.provider.log.append("misuse" if self.executables else "close state")


class Executable:
    def __init__(self, inner, state):
        self.inner, self.state, self.runs = inner, state, []
        state.executables.add(self)

    def __call__(self, inputs, context):
        self.runs.append(None)
        try:
            self.state.check()
            return self.inner(inputs, context)
        finally:
            self.runs.pop()

    def close(self):
        self.state.provider.log.extend("misuse" for _ in self.runs)
        self.state.executables.remove(self)
        self.inner.close()


class Npu(Restarting, Host):
    pass


class Gpu(Restarting, Accelerator):
    pass


@pytest.fixture
def host(register):
    return register("host", Host())


@pytest.fixture(params=[Npu, Gpu], ids=["on the fast path", "per shape with memory"])
def npu(request, register, host):
    return register("npu", request.param(concurrent=True))


def assert_all_closed_in_order(provider):
    assert provider.counts["misuse"] == 0
    assert provider.counts["close state"] == provider.counts["opened"]
    assert provider.counts["close executable"] == len(provider.compiled)


def test_the_run_is_redone_and_the_device_is_opened_anew(npu, host):
    with epkit.InferenceSession(CHAIN, AT_ONCE, ["npu", "host"]) as session:
        for restarts in (1, 2):
            assert serve(session) == ("npu",)
            npu.restart()
            with pytest.warns(epkit.FallbackWarning, match="the watchdog bit"):
                assert serve(session) == ("host",)
            serve_until(session, ("npu",))
            assert npu.counts["dead handle"] == npu.counts["close state"] == restarts
            assert len(npu.compiled) == restarts + 1
        assert session.placement.fallbacks == ()
        assert len(host.compiled) == 1


@pytest.mark.parametrize("keywords", [{"strict": True}, {"enable_fallback": False}])
def test_a_session_that_may_not_fail_over_loses_one_run(npu, keywords):
    with epkit.InferenceSession(CHAIN, NEVER, ["npu"], **keywords) as session:
        serve(session)
        npu.restart()
        with pytest.raises((epkit.FallbackError, epkit.DeviceRestarted), match="the watchdog bit"):
            serve(session)
        npu.cannot_open = True
        with pytest.raises(epkit.Error, match="still down"):
            serve(session)
        npu.cannot_open = False
        assert serve(session) == ("npu",)
    assert_all_closed_in_order(npu)


def test_the_other_sessions_never_touch_their_dead_handles(npu):
    sessions = [epkit.InferenceSession(CHAIN, NEVER, ["npu", "host"]) for _ in range(3)]
    assert [serve(session) for session in sessions] == [("npu",)] * 3
    npu.restart()
    assert serve(sessions[0]) == ("host",)
    sessions.append(epkit.InferenceSession(CHAIN, providers=["npu"], strict=True))
    with warnings.catch_warnings(action="error"):
        assert [serve(session) for session in sessions[1:]] == [("npu",)] * 3
    assert npu.counts["dead handle"] == 1
    for session in sessions:
        session.close()
    assert_all_closed_in_order(npu)


def test_a_device_that_stays_down_or_keeps_restarting_is_tried_until_it_works(npu, host):
    session = epkit.InferenceSession(CHAIN, AT_ONCE, ["npu", "host"])
    serve(session)

    def serve_elsewhere_until(entry):
        goal = npu.counts[entry] + 3
        while npu.counts[entry] < goal:
            assert serve(session) == ("host",)

    def crash(partition):
        npu.restart()
        raise sdk.DeviceRestarted("again")

    npu.cannot_open, npu.before_run = True, crash
    serve_elsewhere_until("open")
    npu.cannot_open = False
    serve_elsewhere_until("opened")
    npu.before_run = lambda partition: None
    serve_until(session, ("npu",))
    assert (len(host.compiled), session.stats["npu"].failovers) == (1, 1)
    assert npu.counts["close state"] == npu.counts["opened"] - 1


def test_a_device_that_is_lost_when_it_is_opened_anew_is_given_up(npu):
    def lose(partition):
        raise sdk.DeviceLost("it is gone")

    with epkit.InferenceSession(CHAIN, NEVER, ["npu"], enable_fallback=False) as session:
        serve(session)
        npu.restart()
        npu.before_compile = lose
        for expected in (epkit.DeviceRestarted, epkit.DeviceLost, epkit.DeviceLost):
            with pytest.raises(expected):
                serve(session)
    assert npu.counts["open"] == 2


def test_a_run_that_is_still_on_the_old_device_keeps_its_executable_open(npu):
    session = epkit.InferenceSession(CHAIN, NEVER, ["npu"], enable_fallback=False)
    entered, released = threading.Event(), threading.Event()

    def hang_once(partition):
        if not entered.is_set():
            entered.set()
            released.wait(30)

    npu.before_run = hang_once
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(serve, session)
        assert entered.wait(30)
        npu.restart()
        with pytest.raises(epkit.DeviceRestarted):
            serve(session)
        assert serve(session) == ("npu",)
        session.close()
        with pytest.raises(epkit.SessionClosed):
            serve(session)
        assert npu.counts["close state"] == npu.counts["close executable"] == 0
        released.set()
        slow.exception()
    assert_all_closed_in_order(npu)


def test_restarts_under_running_threads(npu):
    sessions = [epkit.InferenceSession(CHAIN, AT_ONCE, ["npu", "host"]) for _ in range(2)]
    stop = threading.Event()

    def keep_serving():
        for session in itertools.cycle(sessions):
            if stop.wait(0.0005):
                return
            serve(session)

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(keep_serving) for _ in range(3)]
        try:
            for _ in range(10):
                npu.restart()
                for session in sessions:
                    serve_until(session, ("npu",))
        finally:
            stop.set()
    for worker in workers:
        worker.result()
    for session in sessions:
        session.close()
    for thread in threading.enumerate():
        if thread.name == "epkit-retry":
            thread.join(30)
    assert npu.counts["opened"] >= 2 * 11
    assert_all_closed_in_order(npu)


def test_tensors_on_the_old_device_are_gone_and_harm_nobody(register, host):
    gpu = register("gpu", Gpu())
    session = epkit.InferenceSession(CHAIN, AT_ONCE, ["gpu", "host"])
    (result,) = session.run_with_ort_values(None, {"x": floats(1)})
    uploaded = epkit.OrtValue.ortvalue_from_numpy(floats(1), "gpu")
    gpu.restart()
    serve(session)
    serve_until(session, ("gpu",))
    for old in (result, uploaded):
        with pytest.raises(epkit.DeviceRestarted, match="watchdog"):
            old.numpy()
        with pytest.raises(epkit.DeviceRestarted, match="a feed lives on that device"):
            session.run(None, {"x": old})
        assert serve(session) == ("gpu",)
    fresh = epkit.OrtValue.ortvalue_from_numpy(floats(-3), "gpu")
    assert session.run(None, {"x": fresh})[0].tolist() == [3]
    assert session.stats["gpu"].failovers == 1
