"""The provider on onnxruntime's CPU provider: options, settings, errors, logs and profiles."""

import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from ort_mock import CPU
from ort_models import X, backends, check_layers, layers, parse

import epkit
import epkit.diagnostics
from benchmarks.plugin_hosts import complaints
from epkit import sdk
from epkit.sdk import events
from epkit_ort import _backend, _profiling
from tests.systems import not_on_wine


def on_ort(model, options=None, **own):
    return epkit.InferenceSession(model, options, [("ort", own)])


@pytest.fixture
def opened(monkeypatch):
    """onnxruntime's sessions, as they are opened."""
    sessions, original = [], _backend.Backend.open

    def spy(*arguments):
        sessions.append(original(*arguments))
        return sessions[-1]

    monkeypatch.setattr(_backend.Backend, "open", spy)
    return sessions


def test_it_runs_only_when_it_is_listed():
    session = on_ort(layers())
    check_layers(session)
    assert set(backends(session).values()) == {CPU}
    assert session.get_providers() == ["OrtExecutionProvider", CPU]
    assert epkit.InferenceSession(layers()).placement.counts == {"cpu": 3}
    assert "OrtExecutionProvider" not in epkit.get_available_providers()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provder": "webgpu"}, "unknown option 'provder'"),
        ({"library": "plugin.so"}, "needs the option `provider`"),
        ({"provider": "a+b", "speed": 1}, r"as in 'a\.speed'"),
        ({"provider": "cuda+CUDAExecutionProvider"}, "twice"),
        ({"custom_ops": "absent.so"}, r"absent\.so"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(epkit.InvalidOption, match=message):
        on_ort(layers(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "tensorrt"}, "has no provider 'tensorrt'"),
        ({"provider": "mine", "library": __file__}, "cannot load"),
    ],
)
def test_a_missing_provider_is_a_fallback(options, message):
    with pytest.warns(epkit.FallbackWarning, match=message):
        epkit.InferenceSession(layers(), providers=[("ort", options), "cpu"])


def test_settings_reach_onnxruntime(opened):
    options = epkit.SessionOptions(intra_op_num_threads=3, enable_cpu_mem_arena=False)
    options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "0")
    check_layers(on_ort(layers(), options))
    got = opened[0].session_options
    assert (got.intra_op_num_threads, got.enable_cpu_mem_arena) == (3, False)
    assert got.graph_optimization_level.name == "ORT_DISABLE_ALL"
    assert got.get_session_config_entry("session.disable_prepacking") == "1"


def test_what_onnxruntime_lacks_goes_to_the_next_provider():
    model = parse("g (int16[2] x) => (int16[2] y) { [add] a = Add(x, x) [relu] y = Relu(a) }")
    session = epkit.InferenceSession(model, providers=["ort", "cpu"])
    assert session.run(None, {"x": np.int16([-1, 2])})[0].tolist() == [0, 4]
    assert session.placement.node("add").provider == "ort"
    reasons = [refusal.reason for node in session.placement.nodes for refusal in node.refusals]
    assert "onnxruntime has no kernel for version 14 on int16" in reasons[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_narrow_weights_inputs_and_outputs(dtype):
    weight = (np.arange(33 * 33).reshape(33, 33) % 15 - 7).astype(dtype)
    name = str(sdk.DataType.of(weight.dtype))
    text = f"""g ({name}[33,33] x, int64[1] row) => (float[1,33] y, {name}[33,33] z) {{
        f = Cast<to=1>(w) y = Gather(f, row) z = Transpose(x) }}"""
    options = epkit.SessionOptions(graph_optimization_level=0)
    session = on_ort(parse(text, w=weight), options)
    y, z = session.run(None, {"x": weight, "row": np.int64([32])})
    assert session.placement.counts == {"ort": 3}
    assert y.tolist() == weight[32:].astype("f").tolist()
    assert z.dtype == dtype
    assert z.astype("f").tolist() == weight.T.astype("f").tolist()


GROW = "g (float[n] x, int64[1] s) => (float[m] y) { [grow] y = Expand(x, s) }"


def test_bad_input_names_the_node_and_not_onnxruntimes_source():
    session = on_ort(parse(GROW))
    with pytest.raises(epkit.InvalidInput, match="node 'grow'") as raised:
        session.run(None, {"x": np.ones(2, "f"), "s": np.int64([3])})
    assert "ONNXRuntimeError" not in str(raised.value)
    assert ".cc:" not in str(raised.value)


@not_on_wine("Wine grants a block of 100 TB, and fills the memory with its own table of the pages")
def test_a_session_outlives_a_lack_of_memory():
    session = on_ort(parse(GROW))
    with pytest.raises(epkit.OutOfMemory):
        session.run(None, {"x": np.ones(1, "f"), "s": np.int64([2**48])})
    assert session.run(None, {"x": np.ones(1, "f"), "s": np.int64([2])})[0].tolist() == [1, 1]


@pytest.mark.timeout(60, method="thread")
def test_a_run_can_be_cancelled():
    session = on_ort(
        parse("""g (int64 n, float x) => (float y) {
            y = Loop(n, "", x) <body = b (int64 i, bool c, float a) => (bool d, float z) {
                d = Identity(c) z = Neg(a) }> }""")
    )
    assert set(backends(session).values()) == {CPU}
    options, one = epkit.RunOptions(), np.ones((), "f")
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(epkit.Cancelled):
        session.run(None, {"n": np.array(2**60), "x": one}, options)
    options.terminate = False
    assert session.run(None, {"n": np.array(3), "x": one}, options)[0] == -1


def test_the_log_level_reaches_a_live_session(caplog):
    session = on_ort(layers())

    def grow_the_arena(rows):
        caplog.clear()
        session.run(None, {"x": np.zeros((rows, 64), "f")})
        return [each.message for each in caplog.records if each.name == "epkit.provider.ort"]

    assert grow_the_arena(1 << 12) == []
    with caplog.at_level(logging.DEBUG, "epkit.provider.ort"):
        assert any("Extending BFCArena" in line for line in grow_the_arena(1 << 14))
    assert grow_the_arena(1 << 16) == []


class Collector:
    """A listener that keeps the kernels and the times of partitions."""

    def __init__(self):
        self.kernels, self.partitions = {}, {}

    @events.hookimpl
    def epkit_listen(self, control):
        control.set_interest(events.Interest(profile=sdk.ProfileLevel.KERNELS))

    @events.hookimpl
    def epkit_event(self, event):
        if isinstance(event, events.KernelsFinished):
            self.kernels[event.run_id] = event
        elif isinstance(event, events.PartitionFinished):
            self.partitions[event.run_id] = event

    def check(self, runs):
        assert len(self.partitions) == runs
        for run_id, partition in self.partitions.items():
            spans = self.kernels[run_id].spans
            assert self.kernels[run_id].thread == partition.thread
            assert [span.nodes for span in spans] == [("product",), ("squash",), ("rectify",)]
            assert (spans[0].name, spans[0].outputs) == ("MatMul", [(1, [2, 64])])
            assert partition.time_ns <= spans[0].start_ns
            end_ns = spans[-1].start_ns + spans[-1].duration_ns
            assert end_ns <= partition.time_ns + partition.duration_ns


def test_kernels_join_a_profile_that_starts_in_mid_life(opened):
    session = on_ort(layers())
    for _ in range(2):
        check_layers(session)
        with epkit.diagnostics.listen(collector := Collector()), ThreadPoolExecutor(3) as pool:
            list(pool.map(check_layers, [session] * 30))
        collector.check(30)
    assert len(opened) == 3


def test_a_long_profile_is_delivered_in_stretches(opened, monkeypatch):
    monkeypatch.setattr(_profiling, "MAX_KERNELS", 12)
    session = on_ort(layers())
    with epkit.diagnostics.listen(collector := Collector()):
        for _ in range(10):
            check_layers(session)
    collector.check(10)
    assert len(opened) == 1 + 3


@pytest.mark.parametrize("ending", ["end_profiling", "close"])
def test_profiling_from_the_start_opens_one_session(opened, tmp_path, ending):
    options = epkit.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "p")
    session = on_ort(layers(), options)
    check_layers(session)
    getattr(session, ending)()
    (trace,) = tmp_path.iterdir()
    assert "product_kernel_time" in [event["name"] for event in json.loads(trace.read_text())]
    assert len(opened) == 1


def test_a_summary_leaves_out_the_late_kernels_of_skipped_runs():
    session = on_ort(layers())
    with session.profile() as profile:
        for _ in range(5):
            check_layers(session)
    assert [each.calls for each in profile.summary(skip_runs=2).operators] == [3, 3, 3]


def test_timing_only_runs_opens_nothing(opened):
    session = on_ort(layers())
    with session.profile(level=sdk.ProfileLevel.RUNS):
        check_layers(session)
    assert len(opened) == 1


def test_a_profiler_that_cannot_start_does_not_fail_the_run(monkeypatch, caplog, tmp_path):
    session = on_ort(layers())
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with session.profile():
        check_layers(session)
    assert "profiler cannot be switched" in caplog.text


def test_external_data_and_compiled_files(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    epkit.compile(tmp_path / "m.onnx", tmp_path / "m.epkit", providers=["ort"])
    session = on_ort(tmp_path / "m.onnx")
    (tmp_path / "weights").write_bytes(b"")
    check_layers(session)
    check_layers(compiled := epkit.InferenceSession(tmp_path / "m.epkit"))
    assert set(backends(compiled).values()) == {CPU}


PROGRAM = """
import sys, numpy, onnxruntime
assert "standing in" in onnxruntime.get_build_info()
options = onnxruntime.SessionOptions()
options.enable_profiling = True
session = onnxruntime.InferenceSession("m.onnx", options, ["CPUExecutionProvider"])
session.run(None, {"x": numpy.load("x.npy")})
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
print(session.last_run.providers, InvalidArgument.__module__, "onnx" in sys.modules)
"""


def test_under_epkit_exec_and_from_the_cache_without_onnx(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", X)
    command = [sys.executable, "-m", "epkit_tools", "exec", "-p", "ort", "-c", PROGRAM]
    for imports_onnx in (True, False):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.stdout, complaints(done.stderr)) == (
            f"('ort',) epkit.errors {imports_onnx}\n",
            "",
        )
    traces = list(tmp_path.glob("*.json"))
    assert ["product_kernel_time" in trace.read_text() for trace in traces] == [True, True]


def test_an_ordinary_session_loads_nothing_of_it(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    program = """import sys, epkit
epkit.InferenceSession("m.onnx", providers=["CPUExecutionProvider"])
epkit.InferenceSession("m.onnx")
assert "epkit_ort" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
