"""Options, libraries, caching, threads, logs and profiles, on the real simulator."""

import csv
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from qnn_testing import SIMULATOR, model_of, normal, on_cpu, on_qnn

import epkit
from epkit.diagnostics import ProfileLevel, attach
from epkit_qnn import _native
from tests.processes.children import check_exit_under_runs
from tests.systems import ON_WINDOWS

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


def test_all_of_onnxruntimes_documented_options_are_accepted(caplog):
    switches = """disable_file_mapped_weights enable_block_quant_weight_optimization
        enable_htp_fp16_precision enable_htp_shared_memory_allocator enable_htp_spill_fill_buffer
        enable_vtcm_backup_buffer_sharing htp_share_resource_optimization
        offload_graph_io_quantization skip_qnn_version_check dump_json_qnn_graph"""
    left_off = """device_id dump_qnn_ir_dlc enable_framework_op_trace enable_htp_prepare_only
        extended_udma htp_bf16_enable"""
    paths = """dump_qnn_ir_dlc_dir framework_op_trace_dir json_qnn_graph_dir op_packages
        profiling_file_path qnn_ir_backend_path qnn_saver_path"""
    provider = with_options(
        **dict.fromkeys(switches.split(), "1"),
        **dict.fromkeys(left_off.split(), "0"),
        **dict.fromkeys(paths.split(), ""),
        backend_type="htp",
        backend_path="libQnnHtp.so",
        soc_model="57",
        htp_arch="75",
        htp_graph_finalization_optimization_mode="3",
        vtcm_mb="4",
        htp_performance_mode="burst",
        rpc_control_latency="100",
        qnn_context_priority="normal_high",
        profiling_level="basic",
        genie_log_level="error",
        num_graph_prepare_threads="4",
    )
    with on_qnn(MODEL, provider) as session:
        assert_right(session.run(None, FEEDS)[0])
        on_qnn(MODEL, ("qnn", session.get_provider_options()["QNNExecutionProvider"])).close()
    unserved = "provider 'qnn': it does not do what these options ask for: dump_json_qnn_graph"
    assert set(caplog.messages) == {unserved}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"soc": "qcs6490"}, "QCS6490"),
        ({"soc": "QCS9075"}, "QCS9100"),
        ({"soc_model": "88"}, "SC8480XP"),
        ({"htp_arch": "73"}, "SM8550"),
        ({"htp_arch": "68", "soc": "SM8750"}, "SM8750"),
        ({"htp_bf16_enable": "1"}, "SC8480XP"),
    ],
)
def test_the_options_choose_a_chip(options, name):
    assert epkit.provider_status(*with_options(**options)).device.name == f"Hexagon NPU of {name}"


CHIPS_AS_QNN_SEES_THEM = """
import re
from epkit_qnn import _native
from epkit_qnn._chips import CHIPS
from epkit_qnn._libraries import find_library
from epkit_qnn._options import Options

backend = _native.Backend(bytes(find_library(Options()).path), 6, 4)
for chip in set(CHIPS.values()):
    backend.open(chip.soc)
    x, y = (_native.Tensor(name, role, 0x232, [4], None, None, 0) for role, name in enumerate("xy"))
    settings = _native.GraphSettings(0, 0, False, False, None)
    backend.compile([_native.Operation("op", "Relu", [x], [y], [], [])], [x], [y], settings).close()
    log = "".join(text for _, text in _native.take_messages())
    assert f"soc_type = {chip.name}" in log and f"min_arch = {chip.architecture}" in log, chip
"""


def test_qnn_agrees_with_the_table_of_chips():
    subprocess.run([sys.executable, "-c", CHIPS_AS_QNN_SEES_THEM], check=True)


IN_BFLOAT16 = """
import warnings
import numpy as np
import epkit
from qnn_testing import assert_agrees, model_of, normal, on_cpu, on_qnn
from random_graphs import Chain

provider = "qnn", {"emulate": True, "htp_bf16_enable": "1", "extended_udma": "1"}
feeds = {"x": 1e7 * normal(4, 8), "mask": np.where(np.tri(4, 8), 0, -np.inf).astype(np.float32)}
constants = {"w": 1e6 * normal(8, 8), "tiny": np.float32(1e-13)}
attention = "p = MatMul(x, w) t = Mul(p, tiny) s = Add(t, mask) y = Softmax(s)"
for body in ("y = MatMul(x, w)", attention):
    model = model_of(body, feeds, constants).SerializeToString()
    for _ in ("compiled", "cached"):
        assert_agrees(model, feeds, 0.03, provider)
assert {node.precision for node in on_qnn(model, provider).placement.nodes} == {"bfloat16"}

warnings.simplefilter("ignore", epkit.FallbackWarning)
for chain in map(Chain, range(20)):
    (y,) = epkit.InferenceSession(chain.model(), providers=[provider]).run(None, chain.feeds)
    (expected,) = on_cpu(chain.model(), chain.feeds)
    np.testing.assert_allclose(y, expected, atol=0.03 * np.abs(expected).max())
"""


def test_bfloat16_has_the_range_that_float16_lacks():
    """In a process of its own, since it needs another chip."""
    subprocess.run([sys.executable, "-c", IN_BFLOAT16], cwd=os.path.dirname(__file__), check=True)


@pytest.mark.parametrize("options", [{"backend_type": "gpu"}, {"backend_path": "QnnSaver.dll"}])
def test_the_other_backends_are_unavailable(options):
    assert "HTP and CPU backends" in epkit.provider_status("qnn", options).unavailable.cause


def test_optrace_and_the_file_of_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    provider = with_options(profiling_level="optrace", profiling_file_path="events.csv")
    with on_qnn(MODEL, provider) as session:
        for _ in range(2):
            assert_right(session.run(None, FEEDS)[0])
    rows = list(csv.DictReader((tmp_path / "events.csv").read_text().splitlines()))
    assert len({row["run"] for row in rows if row["nodes"] == "conv"}) == 2
    assert (tmp_path / "epkit_schematic.bin").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soc": "Pentium"}, "one of SM7325"),
        ({"optimization_level": 4}, "0 to 3"),
        ({"vtcm_mb": -1}, "0 to 1024"),
        ({"max_contexts": 0}, "1 to 65536"),
        ({"backend_path": "libOther.so"}, "must name Qualcomm's library"),
        ({"profiling_file_path": "no/such/folder.csv"}, "cannot be written"),
        ({"htp_arch": 99}, "no chip with Hexagon v99 is known"),
        ({"soc": 57, "htp_bf16_enable": 1}, "'bfloat16' needs Hexagon v81"),
        ({"soc": 57, "extended_udma": 1}, "'extended_udma' needs Hexagon v81"),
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
    [(None, "names no file"), ("text", "QnnHtp"), ("foreign", "not a QNN backend")],
)
def test_a_bad_library_falls_back(tmp_path, library, message):
    path = tmp_path / ("QnnHtp.dll" if ON_WINDOWS else "libQnnHtp.so")
    if library == "text":
        path.write_text("no library")
    elif library == "foreign":
        shutil.copy(_native.__file__, path)
    with pytest.warns(epkit.FallbackWarning, match=message):
        session = epkit.InferenceSession(MODEL, providers=[with_options(backend_path=path), "cpu"])
    with session:
        assert session.placement.counts == {"cpu": 2}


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
    assert compiles_in_a_new_process(model_path, performance_mode="burst") == 0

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
    from epkit_qnn._chips import NO_CHIP
    from epkit_qnn._interface import Interface

    empty = dict.fromkeys(Interface.__annotations__, ()) | {"steps": {}}
    data = _storage.pack("HTP", NO_CHIP, Interface(**empty), b"weights")
    assert _storage.unpack(memoryview(data), "HTP")[2] == b"weights"
    for damaged in (b"", data[:-1], data[:-1] + b"S", data[:8] + b"\3" + data[9:]):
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
