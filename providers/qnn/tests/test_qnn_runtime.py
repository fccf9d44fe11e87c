"""Options, libraries, caching, threads, logs and profiles, on the real simulator."""

import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from qnn_testing import SIMULATOR, model_of, normal, on_cpu, on_qnn

import epkit
from epkit.diagnostics import ProfileLevel, attach
from tests.processes.children import check_exit_under_runs

FEEDS = {"x": normal(1, 4, 8, 8)}
MODEL = model_of(
    "[conv] c = Conv<pads = [1, 1, 1, 1]>(x, w) [softmax] y = Softmax(c)",
    FEEDS,
    {"w": normal(8, 4, 3, 3, seed=1) / 6},
)
DYNAMIC = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    graph (float[n, 4] x) => (float[m] y) <int64[1] one = {1}, int64[1] four = {4}> {
        rows = Shape<end = 1>(x)
        count = Mul(rows, four)
        flat = Reshape(x, count)
        y = Tanh(flat)
    }
""")

RUN_AND_COUNT_COMPILES = """
import json, sys
from unittest import mock
import numpy, epkit
from epkit_qnn._session import Session

with mock.patch.object(Session, "compile", autospec=True, side_effect=Session.compile) as spy:
    providers = [("qnn", {"emulate": True, **json.loads(sys.argv[2])})]
    session = epkit.InferenceSession(sys.argv[1], providers=providers, strict=True)
    (y,) = session.run(None, {"x": numpy.load(sys.argv[3])})
assert "onnxruntime" not in sys.modules
print(json.dumps({"compiles": spy.call_count, "y": y.tolist()}))
"""


@pytest.fixture
def model_path(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def compiles_in_a_new_process(tmp_path):
    """Also checks the answer, and that QNN leaves standard output alone."""
    np.save(tmp_path / "x.npy", FEEDS["x"])

    def run(path, **options):
        script = [sys.executable, "-c", RUN_AND_COUNT_COMPILES]
        output = subprocess.check_output([*script, path, json.dumps(options), tmp_path / "x.npy"])
        report = json.loads(output)
        assert_right(report["y"])
        return report["compiles"]

    return run


def assert_right(y, model=MODEL, feeds=FEEDS):
    np.testing.assert_allclose(y, on_cpu(model, feeds)[0], atol=0.005)


def with_options(**options):
    return "qnn", {"emulate": True, **options}


def test_the_simulator_is_used_only_on_request():
    assert "QNNExecutionProvider" not in epkit.get_available_providers()
    with pytest.warns(epkit.FallbackWarning, match="emulate"):
        epkit.InferenceSession(MODEL, providers=["qnn", "cpu"]).close()
    with on_qnn(MODEL) as session:
        assert {node.precision for node in session.placement.nodes} == {"float16"}


def test_onnxruntimes_option_names_work():
    provider = with_options(
        backend_path="libQnnHtp.so",
        soc_model="57",
        htp_graph_finalization_optimization_mode="3",
        vtcm_mb="4",
        htp_performance_mode="burst",
        enable_htp_fp16_precision="1",
    )
    with on_qnn(MODEL, provider) as session:
        assert_right(session.run(None, FEEDS)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soc": "Pentium"}, "one of SM7325"),
        ({"optimization_level": 4}, "0 to 3"),
        ({"vtcm_mb": -1}, "0 to 1024"),
        ({"backend_path": "libQnnGpu.so"}, "must name libQnnHtp.so or libQnnCpu.so"),
        ({"backend": "cpu", "backend_path": "libQnnHtp.so"}, "names another"),
        ({"soc": "sm8750"}, "is SM8750, but this process has already chosen SM8650"),
    ],
)
def test_bad_options(options, message):
    on_qnn(MODEL).close()
    with pytest.raises(epkit.InvalidOption, match=message):
        on_qnn(MODEL, with_options(**options))


def test_a_failed_finalize_falls_back(tmp_path):
    """An older chip, in a process of its own, validates a Gelu and then cannot compile it."""
    onnx.save(model_of("y = Gelu(x)", FEEDS), path := tmp_path / "gelu.onnx")
    command = ["explain", path, "-p", "qnn:emulate=true,soc=30", "-p", "cpu", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "epkit_tools", *command]))
    assert report["counts"] == {"cpu": 1}
    assert "graphFinalize returned 1002" in json.dumps(report["fallbacks"])


@pytest.mark.parametrize(
    ("library", "message"),
    [(None, "names no file"), ("text", "libQnnHtp.so"), ("foreign", "not a QNN backend")],
)
def test_a_bad_library_falls_back(tmp_path, library, message):
    path = tmp_path / "libQnnHtp.so"
    if library == "text":
        path.write_text("no library")
    elif library == "foreign":
        path.symlink_to(np._core._multiarray_umath.__file__)
    with pytest.warns(epkit.FallbackWarning, match=message):
        session = epkit.InferenceSession(MODEL, providers=[with_options(backend_path=path), "cpu"])
    with session:
        assert session.placement.counts == {"cpu": 2}


def test_the_sdk_is_searched_in_place_of_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    assert "has no libQnnHtp.so" in epkit.provider_status(*SIMULATOR).unavailable.cause
    folder = tmp_path / "lib" / "x86_64-linux-clang"
    folder.mkdir(parents=True)
    (folder / "libQnnHtp.so").touch()
    (tmp_path / "sdk.yaml").write_text("product: QAIRT\nversion: 2.99.0\n")
    assert "2.99.0" in epkit.provider_status(*SIMULATOR).device.identity


def test_each_shape_is_one_partition_and_an_empty_one_falls_back():
    with epkit.InferenceSession(DYNAMIC, providers=[SIMULATOR, "cpu"]) as session:
        for rows in (3, 1, 3):
            feeds = {"x": normal(rows, 4)}
            assert_right(session.run(None, feeds)[0], DYNAMIC, feeds)
            assert session.last_run.providers == ("qnn",)
            assert [len(each.partitions) for each in session.last_run.specializations] == [1]
        assert session.run(None, {"x": normal(0, 4)})[0].shape == (0,)
        assert "cpu" in session.last_run.providers


def test_eight_threads_share_a_session():
    feeds = [{"x": normal(1 + seed % 3, 4, seed=seed)} for seed in range(64)]
    with on_qnn(DYNAMIC) as session, ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: session.run(None, each)[0], feeds))
    for result, each in zip(results, feeds, strict=True):
        np.testing.assert_allclose(result, np.tanh(each["x"]).ravel(), atol=0.005)


def test_a_second_process_starts_from_the_cache(model_path, cache_dir, compiles_in_a_new_process):
    on_qnn(model_path).close()
    assert compiles_in_a_new_process(model_path) == 0

    for entry in filter(lambda path: path.is_file() and path.stat().st_size, cache_dir.rglob("*")):
        contents = bytearray(entry.read_bytes())
        contents[len(contents) // 2] ^= 0x10
        entry.write_bytes(contents)
    assert compiles_in_a_new_process(model_path) == 1


def test_a_pc_compiles_for_another_chip(model_path, compiles_in_a_new_process, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_SIZE", "0")
    compiled = model_path.with_suffix(".epkit")
    command = ["compile", model_path, "-p", "qnn:soc=SM8750", "-o", compiled]
    subprocess.run([sys.executable, "-m", "epkit_tools", *command], check=True)
    assert compiles_in_a_new_process(compiled, soc=69) == 0


def test_damaged_bytes_never_reach_qnn():
    from epkit_qnn import _storage
    from epkit_qnn._interface import Interface

    empty = dict.fromkeys(Interface.__annotations__, ()) | {"steps": {}}
    data = _storage.pack("HTP", Interface(**empty), b"weights")
    assert _storage.unpack(memoryview(data), "HTP")[1] == b"weights"
    for damaged in (b"", data[:-1], data[:-1] + b"S", data[:8] + b"\2" + data[9:]):
        with pytest.raises(epkit.CompileError, match="stored"):
            _storage.unpack(memoryview(damaged), "HTP")
    with pytest.raises(epkit.CompileError, match="compiled for HTP"):
        _storage.unpack(memoryview(data), "CPU")


def test_a_tracer_raises_and_restores_qnns_log_level(monkeypatch, caplog):
    logger = logging.getLogger("epkit.provider.qnn")
    with on_qnn(MODEL) as session:
        session.run(None, FEEDS)
        with attach(os.getpid(), log_level=logging.DEBUG, profile=ProfileLevel.KERNELS) as tracer:
            session.run(None, FEEDS)
            traced = json.dumps(tracer.detach())
        session.run(None, FEEDS)  # Delivers what QNN said about the change of level itself.
        # All that QNN says goes through this method, whatever the logger's level.
        said = []
        monkeypatch.setattr(logger, "log", lambda *message: said.append(message))
        session.run(None, FEEDS)
    assert "QnnGraph_execute" in traced
    assert "cycles" in traced
    assert said == []
    assert caplog.records == []


@pytest.mark.parametrize("cached", [False, True])
def test_node_events_can_be_switched_on_in_a_live_session(model_path, cached, caplog):
    if cached:
        on_qnn(model_path).close()
    with caplog.at_level(logging.INFO, "epkit"):
        session = on_qnn(model_path)
    assert ("comes from the compile cache" in caplog.text) == cached
    with session:
        session.run(None, FEEDS)
        with session.profile() as profile:
            assert_right(session.run(None, FEEDS)[0])
    seconds = {total.name: total.seconds for total in profile.summary().operators}
    assert seconds["Conv"] > 0
    assert seconds["Softmax"] > 0


@pytest.mark.parametrize("level", ["off", "basic"])
def test_node_events_need_the_detailed_level(level):
    with (
        on_qnn(MODEL, with_options(profiling_level=level)) as session,
        session.profile() as profile,
    ):
        session.run(None, FEEDS)
    events = json.dumps(profile.events)
    assert ("graphExecute" in events) == (level == "basic")
    assert "Conv2d" not in events


def test_a_run_may_outlive_the_interpreter(tmp_path):
    session = epkit.InferenceSession(MODEL, providers=[("qnn", {"emulate": True})], strict=True)
    check_exit_under_runs(session, FEEDS, tmp_path, chatter="# LIBNATIVE: ")
