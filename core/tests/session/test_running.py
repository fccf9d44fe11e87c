"""Feeds, results and the life of a session."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx
import pytest

import epkit
from core.tests.support import Accelerator, GeneralPath, Host, floats, model
from epkit import sdk
from tests.systems import needs_fork

PAIR = model(
    "g (float[N, 2] x) => (float[N, 2] y, float[N, 2] z) { a = Neg(x) y = Abs(a) z = Add(a, a) }"
)
X = np.array([[1, -2], [3, -4]], np.float32)

both_paths = pytest.mark.parametrize("options", [None, GeneralPath()], ids=["short", "general"])


@pytest.fixture
def host(register):
    return register("host", Host())


@pytest.fixture
def session(host):
    return epkit.InferenceSession(PAIR, providers=["host"], strict=True)


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


class OnlyDLPack:
    def __dlpack__(self, **arguments):
        return X.__dlpack__(**arguments)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


@both_paths
@pytest.mark.parametrize(
    "feed",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.frombuffer(X.tobytes(), np.float32).reshape(2, 2),
        X.astype(X.dtype.newbyteorder()),
        unaligned(X),
        X.view(np.recarray),
        X.tolist(),
        X.astype(int).tolist(),
        OnlyDLPack(),
        epkit.OrtValue.ortvalue_from_numpy(X),
    ],
)
def test_untidy_feeds_are_put_in_order(session, feed, options):
    session.run(None, {"x": X}, options)  # A feed of the same shape must not pass on its credit.
    np.testing.assert_array_equal(session.run(None, {"x": feed}, options), [abs(X), -2 * X])


@both_paths
@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, r"lack \['x'\]"),
        (None, {"xx": X}, "no input 'xx' .did you mean 'x'"),
        (None, {"x": X, 3: X}, "no input 3"),
        (None, [X], "must be a dict"),
        (None, {"x": X.astype(float)}, "input 'x': expected float32.*got float64"),
        (None, {"x": X[0]}, r"expected shape \[N, 2\], and got \[2\]"),
        (None, {"x": X.reshape(1, 4)}, r"got \[1, 4\]"),
        (None, {"x": None}, "got NoneType"),
        (None, {"x": [[1, 2], [3]]}, "cannot make a tensor"),
        (None, {"x": [["a", "b"]]}, "expected float32"),
        (None, {"x": [[1j, 2]]}, "complex"),
        (None, {"x": np.zeros((2, 2), "datetime64[s]")}, "no element type"),
        (["yy"], {"x": X}, "no output or inner value 'yy' .did you mean 'y'"),
        ("y", {"x": X}, "list of names"),
        ([["y"]], {"x": X}, "list of names"),
    ],
)
def test_a_wrong_argument_is_one_clear_error_and_harms_nothing(
    session, names, feeds, message, options
):
    session.run(None, {"x": X}, options)
    with pytest.raises(epkit.InvalidInput, match=message):
        session.run(names, feeds, options)
    np.testing.assert_array_equal(session.run(None, {"x": X}, options)[0], abs(X))


@pytest.mark.parametrize(
    ("declared", "feed", "expected"),
    [
        ("int64", 3, np.int64(3)),
        ("int64", np.array([3]), np.int64(3)),
        ("float", np.float32(3), np.float32(3)),
        ("uint64[2]", [1, 2**64 - 1], np.array([1, 2**64 - 1], np.uint64)),
        ("bool[2]", [0, 1], np.array([False, True])),
        ("float[0]", [], floats()),
        ("string[2]", ["a", "é"], np.array(["a", "é"], object)),
        ("string[2]", np.array(["a", "é"]), np.array(["a", "é"], object)),
        ("string[1]", np.array(["é".encode()]), np.array(["é"], object)),
        ("int64[1]", [1.5], None),
        ("uint8[1]", [256], None),
        ("uint8[1]", [-1], None),
        ("bool[1]", [2], None),
        ("string[1]", [1], None),
        ("string[1]", [b"\xff"], None),
    ],
)
def test_values_without_a_type_take_the_inputs_if_they_fit(declared, feed, expected):
    session = epkit.InferenceSession(model(f"g ({declared} x) => ({declared} x) {{}}"))
    if expected is None:
        with pytest.raises(epkit.InvalidInput, match="input 'x'"):
            session.run(None, {"x": feed})
    else:
        np.testing.assert_array_equal(session.run(None, {"x": feed})[0], expected, strict=True)


def test_sequences_optionals_and_maps():
    ports = "seq(float[N]) s, optional(float[1]) o, map(string, float) m"
    session = epkit.InferenceSession(model(f"g ({ports}) => ({ports}) {{}}"))
    assert [each.type for each in session.get_inputs()] == [
        "seq(tensor(float))",
        "optional(tensor(float))",
        "map(string,tensor(float))",
    ]
    feeds = {"s": [floats(1), [2, 3]], "m": {"a": 1}}
    sequence, optional, mapping = session.run(None, feeds)
    assert ([each.tolist() for each in sequence], optional, mapping) == (
        [[1], [2, 3]],
        None,
        {"a": 1.0},
    )
    assert not np.shares_memory(sequence[0], feeds["s"][0])
    assert session.run(["o"], feeds | {"o": [4]})[0].tolist() == [4]
    for wrong in ({"s": floats(1)}, {"s": [np.ones(1)]}, {"m": [1]}, {"m": {1: 1}}, {"o": [1, 2]}):
        with pytest.raises(epkit.InvalidInput):
            session.run(None, feeds | wrong)


@both_paths
def test_outputs_come_in_the_order_asked_for(session, options):
    expected = {"y": abs(X), "z": -2 * X, "a": -X, "x": X}
    for names in (["z"], ("z", "y"), ["y", "z"], ["z", "z"], ["a"], ["x", "z", "a"]):
        results = session.run(names, MappingProxyType({"x": X}) if options else {"x": X}, options)
        np.testing.assert_array_equal(results, [expected[name] for name in names])
        assert len({id(each) for each in [X, *results]}) == len(names) + 1
    assert len(session.run([], {"x": X}, options)) == 2


def test_inner_values_cost_one_plan_for_each_set(session, host):
    for _ in range(2):
        session.run(["a", "y"], {"x": X})
        session.run(["a"], {"x": X})
    assert len(host.compiled) == 2


def test_outputs_that_are_inputs_constants_or_repeated_belong_to_the_caller(host):
    proto = model("""g (float[1] x) => (float[1] x, float[1] w, float[1] y, float[1] y)
        <float[1] w = {7}> { y = Neg(x) }""")
    session, x = epkit.InferenceSession(proto, providers=["host"]), floats(1)
    for _ in range(2):
        results = session.run(None, {"x": x})
        for result, expected in zip(results, (1, 7, -1, -1), strict=True):
            assert result.tolist() == [expected]
            result[...] = 0
    assert x.tolist() == [1]


def test_an_initializer_is_a_constant_until_it_is_fed(host):
    proto = model("g (float[1] x, float[1] w) => (float[1] y) { a = Neg(w) y = Add(x, a) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(5), "w"))
    session = epkit.InferenceSession(proto, providers=["host"], strict=True)
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert session.get_overridable_initializers() == [epkit.NodeArg("w", "tensor(float)", [1])]
    for _ in range(2):
        assert session.run(None, {"x": floats(1)})[0].tolist() == [-4]
        assert session.run(None, {"w": floats(2), "x": floats(1)})[0].tolist() == [-1]
    assert [len(partition.nodes) for partition in host.compiled] == [1, 2]
    with pytest.raises(epkit.InvalidInput, match="lack"):
        session.run(None, {"w": floats(2)})


def test_the_model_is_described_as_onnxruntime_describes_it(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = model(
        "g (float[N, 2, ?] x, int64 n) => (float[N, 2, M] y, int64 m) { y = Neg(x) m = Neg(n) }"
    )
    proto.producer_name, proto.doc_string, proto.model_version = "test", "about", 3
    onnx.helper.set_model_props(proto, {"key": "value"})

    def description(runtime):
        session = runtime.InferenceSession(
            proto.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        ports = [*session.get_inputs(), *session.get_outputs()]
        fields = epkit.ModelMetadata.__dataclass_fields__
        return (
            [(each.name, each.type, each.shape) for each in ports],
            [getattr(session.get_modelmeta(), name) for name in fields],
            session.get_providers(),
            session.end_profiling(),
        )

    assert description(epkit) == description(onnxruntime)


def test_a_missing_or_truncated_file_is_one_clear_error(tmp_path, host):
    path = tmp_path / "modèle.onnx"
    with pytest.raises(epkit.ModelNotFound, match=r"modèle\.onnx"):
        epkit.InferenceSession(path, providers=["host"])
    path.write_bytes(PAIR.SerializeToString()[:40])
    with pytest.raises(epkit.InvalidModel, match=r"modèle\.onnx"):
        epkit.InferenceSession(str(path), providers=["host"])
    assert host.log == []


@both_paths
def test_last_run_is_per_thread_and_stats_count_all(session, options):
    session.run(None, {"x": X}, options)
    mine = session.last_run

    def elsewhere():
        before = session.last_run
        session.run(None, {"x": X}, options)
        return before, session.last_run

    with ThreadPoolExecutor(1) as pool:
        before, after = pool.submit(elsewhere).result()
    assert before is None
    assert after.run_id > mine.run_id
    assert session.last_run == mine
    assert session.stats["host"].runs == 2
    assert session.stats["host"].seconds > 0


@pytest.mark.parametrize("options", [epkit.RunOptions(), GeneralPath()], ids=["short", "general"])
def test_an_executable_sees_terminate_in_the_runs_of_those_options_alone(register, options):
    seen = []

    class Watchful(Host):
        @epkit.sdk.hookimpl
        def epkit_compile(self, partition):
            def run(inputs, context):
                options.terminate = True
                seen.append(context.cancelled)
                return self.compute(partition, inputs)

            return run

    register("host", Watchful())
    session = epkit.InferenceSession(PAIR, providers=["host"])
    session.run(None, {"x": X}, options)
    session.run(None, {"x": X})
    with pytest.raises(epkit.Cancelled):
        session.run(None, {"x": X}, options)
    assert seen == [True, False]


@pytest.mark.parametrize("nothing", [None, "", [], (), {}, b"", 0, False])
def test_no_names_ask_for_every_output(session, nothing):
    expected = session.run(None, {"x": X})
    np.testing.assert_equal(session.run(nothing, {"x": X}), expected)
    assert len(session.run_with_ort_values(nothing, {"x": X})) == len(expected)


def test_a_session_has_onnxruntimes_attribute_for_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = model("g (float[1] x) => (float[1] y) { y = Neg(x) }").SerializeToString()
    Path("model.onnx").write_bytes(data)
    assert epkit.InferenceSession(Path("model.onnx"))._model_path == "model.onnx"
    assert epkit.InferenceSession(data)._model_path is None


@both_paths
def test_closing_waits_for_no_run_and_pulls_nothing_from_under_one(session, host, options):
    entered, closed = threading.Event(), threading.Event()
    host.before_run = lambda partition: (entered.set(), closed.wait(30))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, None, {"x": X}, options)
        assert entered.wait(30)
        session.close()
        assert host.log == ["open"]
        with pytest.raises(epkit.SessionClosed):
            session.run(None, {"x": X}, options)
        closed.set()
        np.testing.assert_array_equal(running.result()[0], abs(X))
    session.close()
    assert host.log == ["open", "run", "close executable", "close state"]
    assert session.placement.counts == {"host": 3}
    with pytest.raises(epkit.SessionClosed):
        session.set_providers(["host"])


def test_a_dropped_session_is_closed_without_the_cycle_collector(host):
    gc.disable()
    try:
        epkit.InferenceSession(PAIR, providers=["host"]).run(None, {"x": X})
        assert host.log[-2:] == ["close executable", "close state"]
    finally:
        gc.enable()


@pytest.mark.parametrize(("concurrent", "overlaps"), [(True, True), (False, False)])
def test_only_a_concurrent_executable_is_entered_twice(register, concurrent, overlaps):
    barrier, met = threading.Barrier(2), []

    def meet(partition):
        try:
            met.append(barrier.wait(30 if overlaps else 0.2))
        except threading.BrokenBarrierError:
            return

    register("host", Host(concurrent=concurrent)).before_run = meet
    session = epkit.InferenceSession(PAIR, providers=["host"])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: session.run(None, {"x": X}), range(2)))
    assert bool(met) == overlaps


def in_child(check):
    """Whether `check` holds in a forked child."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_runs_though_another_thread_held_the_lock_at_the_fork(session, host):
    entered, forked, parent = threading.Event(), threading.Event(), os.getpid()
    host.before_run = lambda partition: os.getpid() == parent and (entered.set(), forked.wait(60))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session.run, None, {"x": X})
        assert entered.wait(30)
        passed = in_child(lambda: np.testing.assert_equal(session.run(None, {"x": X})[0], abs(X)))
        forked.set()
    assert passed


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_compiles_though_another_thread_was_indexing_a_graph_at_the_fork():
    entered, forked = threading.Event(), threading.Event()

    class SlowNodes(tuple):
        def __iter__(self):
            entered.set()
            forked.wait(60)
            return super().__iter__()

    graph = sdk.Graph(name="g", inputs=(), outputs=(), nodes=SlowNodes(), opsets={})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(graph.consumers, None)
        assert entered.wait(30)
        passed = in_child(lambda: epkit.InferenceSession(PAIR, providers=["cpu"]))
        forked.set()
    assert passed


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_device_that_does_not_survive_fork_is_lost_in_the_child_alone(register, host):
    gpu = register("gpu", Accelerator(survives_fork=False))
    register("unopened", Accelerator(survives_fork=False))
    assert epkit.provider_status("unopened").usable
    session = epkit.InferenceSession(PAIR, providers=["gpu", "host"])

    def check():
        with pytest.warns(epkit.FallbackWarning, match="forked"):
            session.run(None, {"x": X})
        assert session.last_run.providers == ("host",)
        assert not epkit.provider_status("gpu").usable
        assert epkit.provider_status("unopened").usable
        session.close()
        assert gpu.log == ["open"]

    assert in_child(check)
    session.run(None, {"x": X})
    assert session.last_run.providers == ("gpu",)


def test_executables_see_the_config_entries_of_their_own_run(register):
    class Curious(Host):
        @sdk.hookimpl
        def epkit_compile(self, partition):
            def call(inputs, context):
                self.log.append(dict(context.config))
                return self.compute(partition, inputs)

            return call

    provider, options = register("curious", Curious()), epkit.RunOptions()
    options.add_run_config_entry("curious.mode", "fast")
    negation = model("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    session = epkit.InferenceSession(negation, providers=["curious"])
    for each in (options, None, epkit.RunOptions()):
        session.run(None, {"x": floats(1)}, each)
    assert provider.log[-3:] == [{"curious.mode": "fast"}, {}, {}]
