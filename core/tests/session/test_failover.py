"""Devices that fail, and come back."""

import json
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import epkit
from core.tests.support import Accelerator, Flaky, Host, floats, model
from epkit._runtime import retry

CHAIN = model("g (float[N] x) => (float[N] y) { a = Neg(x) y = Abs(a) }")
NEVER = epkit.SessionOptions(retry_delay=1e6)
AT_ONCE = epkit.SessionOptions(retry_delay=0, max_retry_delay=0)


def serve(session):
    assert session.run(None, {"x": floats(1, -2)})[0].tolist() == [1, 2]
    return session.last_run.providers


def serve_until(session, providers):
    deadline = time.monotonic() + 30
    while serve(session) != providers:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def gpu(register):
    register("host", Host())
    return register("gpu", Flaky())


@pytest.mark.parametrize("ops", [{"Neg", "Abs"}, {"Abs"}], ids=["whole", "split"])
def test_the_run_is_redone_on_the_next_provider_with_one_warning(gpu, ops):
    gpu.ops = ops
    session = epkit.InferenceSession(CHAIN, NEVER, ["gpu", "host"])
    assert "gpu" in serve(session)
    gpu.fault = epkit.DeviceError
    with pytest.warns(epkit.FallbackWarning, match="'gpu'.*the injected fault") as caught:
        assert [serve(session) for _ in range(3)] == [("host",)] * 3
    assert [each.filename for each in caught] == [__file__]
    assert gpu.counts["fault"] == 1
    assert session.placement.counts == {"host": 2}
    assert session.placement.fallbacks == session.last_run.fallbacks
    assert [each.kind for each in session.last_run.fallbacks] == ["failover"]
    assert (session.stats["gpu"].runs, session.stats["gpu"].failovers) == (1, 1)


def test_several_devices_fail_in_one_run(gpu, register):
    npu = register("npu", Flaky())
    session = epkit.InferenceSession(CHAIN, NEVER, ["gpu", "npu", "host"])
    gpu.fault, npu.fault = epkit.DeviceError, epkit.DeviceLost
    with pytest.warns(epkit.FallbackWarning):
        assert serve(session) == ("host",)
    assert [each.provider for each in session.placement.fallbacks] == ["gpu", "npu"]


def test_the_device_is_tried_off_the_requests_path_and_takes_over_again(gpu):
    session = epkit.InferenceSession(CHAIN, AT_ONCE, ["gpu", "host"])
    threads, stuck, mended = [], threading.Event(), threading.Event()

    def hang(partition):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            raise epkit.DeviceError("busy")
        stuck.set()
        mended.wait(30)

    gpu.before_run = hang
    with pytest.warns(epkit.FallbackWarning):
        serve(session)
    assert stuck.wait(30)
    assert [serve(session) for _ in range(3)] == [("host",)] * 3
    assert threads[1:] != [threading.current_thread()]
    assert len(threads) == 2
    mended.set()
    serve_until(session, ("gpu",))
    assert session.placement.fallbacks == session.last_run.fallbacks == ()
    assert (len(gpu.compiled), session.stats["gpu"].runs) == (1, 1)


def test_the_delay_doubles_to_its_limit_and_resets_only_after_a_steady_spell(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    backoff = retry.Backoff(1, 5)

    def delay():
        backoff.failed()
        start, tried = now[0], []
        while not tried:
            now[0] += 1
            backoff.start_if_due(lambda: tried.append(True) or (lambda: None))
        backoff._thread.join()
        return now[0] - start

    assert [delay() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.recovered()
    assert delay() == 5
    backoff.recovered()
    now[0] += 6
    assert delay() == 1


def test_a_lost_device_is_never_used_again_by_any_session(gpu):
    first, second = (epkit.InferenceSession(CHAIN, AT_ONCE, ["gpu", "host"]) for _ in range(2))
    gpu.fault = epkit.DeviceLost
    for session in (first, second):
        with pytest.warns(epkit.FallbackWarning, match="lost its device.*injected"):
            assert [serve(session) for _ in range(3)] == [("host",)] * 3
    assert gpu.counts["fault"] == 1
    assert first.last_run.fallbacks[0].kind == "failover"
    assert "GpuExecutionProvider" not in epkit.get_available_providers()
    with pytest.raises(epkit.FallbackError, match="lost"):
        epkit.InferenceSession(CHAIN, providers=["gpu"], strict=True)


@pytest.mark.parametrize(
    ("fault", "keywords", "raised"),
    [
        (epkit.InvalidInput, {}, epkit.InvalidInput),
        (MemoryError, {}, epkit.OutOfMemory),
        (RuntimeError, {}, epkit.ProviderError),
        (epkit.DeviceError, {"strict": True}, epkit.FallbackError),
        (epkit.DeviceError, {"enable_fallback": False}, epkit.DeviceError),
        (epkit.OutOfRange, {"strict": True}, epkit.FallbackError),
        (epkit.OutOfRange, {"enable_fallback": False}, epkit.OutOfRange),
    ],
)
def test_what_does_not_fail_over(gpu, fault, keywords, raised):
    session = epkit.InferenceSession(CHAIN, NEVER, ["gpu", "host"], **keywords)
    gpu.fault = fault
    with pytest.raises(raised, match=r"provider 'gpu'.*injected"):
        serve(session)
    gpu.fault = None
    assert serve(session) == ("gpu",)
    assert session.stats["gpu"].failovers == 0


@pytest.mark.parametrize("fault", [epkit.DeviceError, epkit.OutOfRange])
def test_with_nowhere_to_go_the_devices_error_is_raised(register, fault):
    only = register("only", Flaky(kernels={"test.Abs": abs}))
    custom = model("g (float[N] x) => (float[N] y) { y = test.Abs(x) }")
    session = epkit.InferenceSession(custom, providers=["only"])
    only.fault = fault
    with pytest.raises(fault, match="injected fault; no other provider can take over"):
        serve(session)
    only.fault = None
    assert serve(session) == ("only",)


def test_a_device_that_fails_while_the_session_is_made_is_tried_again_too(gpu):
    gpu.before_compile, gpu.fault = gpu.before_run, epkit.DeviceError
    with pytest.warns(epkit.FallbackWarning, match="injected") as caught:
        session = epkit.InferenceSession(CHAIN, AT_ONCE, ["gpu", "host"])
    assert len(caught) == 1
    assert serve(session) == ("host",)
    gpu.fault = None
    serve_until(session, ("gpu",))


def test_a_failure_that_shows_only_in_the_download_fails_over(register):
    def fail():
        raise epkit.DeviceError("a queued kernel failed")

    register("npu", Accelerator()).before_download = fail
    with pytest.warns(
        epkit.FallbackWarning, match="(?s)queued kernel.*'cpu' was not listed"
    ) as caught:
        assert serve(epkit.InferenceSession(CHAIN, NEVER, ["npu"])) == ("cpu",)
    assert len(caught) == 1


def test_a_feed_on_the_lost_device_cannot_be_recovered(register):
    def lose(partition):
        raise epkit.DeviceLost("fell off the bus")

    npu = register("npu", Accelerator())
    session = epkit.InferenceSession(CHAIN, providers=["npu", "cpu"])
    (state,) = session.run_with_ort_values(None, {"x": floats(1)})
    npu.before_run = lose
    with pytest.warns(epkit.FallbackWarning), pytest.raises(epkit.DeviceLost, match="a feed lives"):
        session.run(None, {"x": state})
    assert serve(session) == ("cpu",)


def test_threads_that_meet_one_failure_share_one_failover(register):
    barrier = threading.Barrier(4)

    def fail_together(partition):
        barrier.wait(30)
        raise epkit.DeviceError("reset")

    register("gpu", Host(concurrent=True)).before_run = fail_together
    session = epkit.InferenceSession(CHAIN, NEVER, ["gpu", "cpu"])
    with pytest.warns(epkit.FallbackWarning) as caught, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(serve, [session] * 4)) == {("cpu",)}
    assert len(caught) == session.stats["gpu"].failovers == 1


def test_set_providers_under_running_threads(register):
    providers = {"host": register("host", Host()), "npu": register("npu", Accelerator())}
    session = epkit.InferenceSession(CHAIN, providers=["host"])
    stop = threading.Event()

    def keep_serving():
        runs = 0
        while not stop.wait(0.0005):
            runs += len(serve(session))
        return runs

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(keep_serving) for _ in range(3)]
        try:
            for name in ["npu", "host"] * 15:
                session.set_providers([name])
                assert serve(session) == (name,)
        finally:
            stop.set()
    runs = 30 + sum(worker.result() for worker in workers)
    assert sum(each.runs for each in session.stats.values()) == runs
    session.close()
    for provider in providers.values():
        assert provider.counts["close executable"] == len(provider.compiled)
        assert provider.counts["close state"] == provider.counts["open"]


def test_a_failed_set_providers_changes_nothing(gpu):
    session = epkit.InferenceSession(CHAIN, providers=["gpu"])
    with pytest.raises(epkit.InvalidOption):
        session.set_providers([("host", {"speed": 1})])
    with warnings.catch_warnings(action="error"), pytest.raises(epkit.FallbackWarning):
        session.set_providers(["DmlExecutionProvider", "host"])
    assert serve(session) == ("gpu",)


SERVICE = """
import json, sys, warnings
import epkit
from core.tests.support import Flaky, floats, model

gpu = Flaky()
epkit.register_provider("gpu", gpu)
session = epkit.InferenceSession(
    model("g (float[N] x) => (float[N] y) { y = Neg(x) }"),
    epkit.SessionOptions(retry_delay=0.01, max_retry_delay=0.05),
    ["gpu", "cpu"],
)
for health in sys.stdin:
    gpu.fault = epkit.DeviceError if health == "sick\\n" else None
    (y,) = session.run(None, {"x": floats(3)})
    reply = {
        "y": y.tolist(),
        "served": session.last_run.providers,
        "why": [each.cause for each in session.last_run.fallbacks],
        "failovers": session.stats["gpu"].failovers,
    }
    print(json.dumps(reply), flush=True)
"""


def test_a_service_that_slides_to_the_cpu_says_so_and_gets_back(pytestconfig):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", SERVICE]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes) as service:

        def request(health):
            print(health, file=service.stdin, flush=True)
            reply = json.loads(service.stdout.readline())
            assert reply["y"] == [-3]
            return reply

        assert request("well")["served"] == ["gpu"]
        for _ in range(5):
            reply = request("sick")
            assert (reply["served"], reply["failovers"]) == (["cpu"], 1)
            assert "the injected fault" in reply["why"][0]
            time.sleep(0.01)
        deadline = time.monotonic() + 30
        while (reply := request("well"))["served"] != ["gpu"]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert (reply["why"], reply["failovers"]) == ([], 1)
        _, errors = service.communicate(timeout=30)
    assert service.returncode == 0
    assert errors.count("FallbackWarning") == 1


@pytest.mark.parametrize("ops", [{"Neg", "Abs"}, {"Abs"}], ids=["whole", "split"])
def test_numbers_out_of_range_move_only_their_own_run(gpu, ops):
    gpu.ops = ops
    session = epkit.InferenceSession(CHAIN, NEVER, ["gpu", "host"])
    for count in (1, 2):
        gpu.fault = epkit.OutOfRange
        with pytest.warns(epkit.FallbackWarning, match="'gpu' cannot compute this run.*injected"):
            assert serve(session) == ("host",)
        assert [each.kind for each in session.last_run.fallbacks] == ["failover"]
        gpu.fault = None
        assert "gpu" in serve(session)
        assert session.placement.fallbacks == session.last_run.fallbacks == ()
        assert session.stats["gpu"].failovers == count
    assert len(gpu.compiled) == 1
