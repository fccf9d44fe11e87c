"""What only a Snapdragon shows, on stand_in.cpp. None of this has run on a real one."""

import ctypes
import logging
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from qnn_testing import model_of, normal

import epkit
from epkit.diagnostics import ProfileLevel, attach
from epkit_qnn import _backend, _libraries
from epkit_qnn._options import Options

FEEDS = {"x": normal(2, 4)}
MODEL = model_of("y = Tanh(x)", FEEDS)
ANY_ROWS = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 21]> g (float[n, 4] x) => (y) { y = Tanh(x) }'
)
AT_ONCE = epkit.SessionOptions(retry_delay=0, max_retry_delay=0)


class Snapdragon:
    """The controls that the stand-in exports, and the provider that uses it."""

    def __init__(self, path):
        self.path = path
        self._library = ctypes.CDLL(str(path))
        self._library.stand_in_take_journal.restype = ctypes.c_char_p
        self._callback = None

    def set(self, **controls):
        for name, value in controls.items():
            ctypes.c_uint32.in_dll(self._library, f"stand_in_{name}").value = value

    def restart(self):
        ctypes.c_uint32.in_dll(self._library, "stand_in_life").value += 1

    def before_execute(self, action):
        self._callback = action and ctypes.CFUNCTYPE(None)(action)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(self._library, "stand_in_before_execute").value = address

    def journal(self, *kinds):
        """The events of these kinds since the last call."""
        lines = [
            line.strip() for line in self._library.stand_in_take_journal().decode().split("\n")
        ]
        assert [line for line in lines if line.startswith("misuse")] == []
        return [line for line in lines if line.startswith(kinds)]

    def provider(self, **options):
        return "qnn", {"backend_path": str(self.path), **options}

    def session(self, model=MODEL, **options):
        return epkit.InferenceSession(model, providers=[self.provider(**options)], strict=True)


@pytest.fixture(scope="session")
def _stand_in(_simulator_status, tmp_path_factory):
    """Laid out like the wheel for Arm64."""
    if not _simulator_status.usable:
        return None
    if sys.platform != "linux":
        pytest.skip("the stand-in is built only on Linux")
    folder, simulator = tmp_path_factory.mktemp("snapdragon"), _libraries.find_library(Options())
    source, built = Path(__file__).with_name("stand_in.cpp"), folder / "libQnnHtp.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f'-DSIMULATOR="{simulator.path}"']
    subprocess.run(["c++", *flags, source, "-ldl", "-o", built], check=True)
    shutil.copy(simulator.path.with_name("build_and_package_info.py"), folder)
    for architecture in (68, 73, 75):
        (folder / f"libQnnHtpV{architecture}Skel.so").touch()
    return Snapdragon(built.resolve())


@pytest.fixture
def pc_file(tmp_path):
    """Compiled for an SM8650, with no device. Name it before `npu`."""
    epkit.compile(MODEL, tmp_path / "model.epkit", providers=[("qnn", {"soc": "SM8650"})])
    return tmp_path / "model.epkit"


@pytest.fixture
def npu(_stand_in, monkeypatch):
    """This machine as an SM8650 whose NPU nobody has opened."""
    host = replace(_libraries.current_host(), obstacle=lambda: None, dsp_folders=("/dsp",))
    monkeypatch.setattr(_libraries, "current_host", lambda: host)
    monkeypatch.setenv("ADSP_LIBRARY_PATH", "")
    _stand_in.set(soc=57, architecture=75, room=100, is_down=0, refuses_votes=0)
    yield _stand_in
    _stand_in.before_execute(None)
    forget(_stand_in)
    _stand_in.journal()


def forget(npu):
    """As if the process had ended."""
    if backend := _backend._opened.pop(npu.path, None):
        backend.abandon()


def serve(session, rows=2, **entries):
    x, options = normal(rows, 4), epkit.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(f"qnn.{key}", value)
    np.testing.assert_allclose(session.run(None, {"x": x}, options)[0], np.tanh(x), atol=0.005)
    return session.last_run.providers


@pytest.mark.parametrize(("given", "expected"), [("", "{0};/dsp"), ("/a;/b", "/a;/b;{0}")])
def test_the_skel_libraries_are_found_and_the_users_folders_kept(npu, given, expected):
    os.environ["ADSP_LIBRARY_PATH"] = given
    for _ in range(2):
        with npu.session() as session:
            assert serve(session) == ("qnn",)
        assert os.environ["ADSP_LIBRARY_PATH"] == expected.format(npu.path.parent)
        forget(npu)


def test_a_pcs_file_loads_on_its_chip_whatever_the_run_time_options(pc_file, npu, recwarn):
    options = {"htp_performance_mode": "burst", "htp_arch": "75", "profiling_level": "off"}
    with npu.session(pc_file, rpc_control_latency=100, **options) as session:
        serve(session)
    assert npu.journal("compile", "restore") == ["restore"]
    assert recwarn.list == []


def test_a_file_for_another_architecture_is_compiled_again(pc_file, npu, caplog):
    npu.set(soc=60, architecture=73)
    message = r"compiled for SM8650 \(Hexagon v75\), and this is SC8380XP \(Hexagon v73\)"
    with pytest.warns(epkit.CompileWarning, match=message), npu.session(pc_file) as session:
        serve(session)
    assert npu.journal("compile", "restore") == ["compile"]
    assert "the options name SM8650 (Hexagon v75), but this is SC8380XP" in caplog.text


def test_a_cache_that_moves_to_another_architecture_is_not_used(npu):
    for soc, architecture, work in [(60, 73, "compile"), (43, 73, "restore"), (57, 75, "compile")]:
        npu.set(soc=soc, architecture=architecture)
        npu.session(MODEL.SerializeToString()).close()
        assert npu.journal("compile", "restore") == [work]
        forget(npu)


def test_an_npu_that_does_not_exist(npu):
    with pytest.raises(epkit.FallbackError, match=r"no NPU with the id 1, only \[0\]"):
        npu.session(device_id=1)


@pytest.mark.parametrize("model", [MODEL, ANY_ROWS], ids=["static", "dynamic"])
def test_all_sessions_come_back_after_a_restart(npu, model):
    provider = npu.provider(performance_mode="burst")
    first, idle = (epkit.InferenceSession(model, AT_ONCE, [provider, "cpu"]) for _ in range(2))
    assert serve(first) == serve(idle) == ("qnn",)
    npu.journal()
    npu.restart()
    npu.set(is_down=1)
    with pytest.warns(epkit.FallbackWarning, match="NPU has restarted: graphExecute returned 1007"):
        assert [serve(first) for _ in range(20)] == [("cpu",)] * 20
    npu.set(is_down=0)
    deadline = time.monotonic() + 30
    while serve(first) != ("qnn",):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    assert serve(idle) == ("qnn",)
    happened = npu.journal("dead", "compile", "restore", "polling")
    assert happened == ["dead", "polling 9999", "restore", "restore"]
    first.close()
    idle.close()


def test_a_restart_that_shows_while_compiling_is_no_compile_error(npu):
    with npu.session(ANY_ROWS) as session:
        npu.restart()
        with pytest.raises(epkit.FallbackError, match="restarted: contextCreate returned 1007"):
            serve(session)
        assert serve(session) == ("qnn",)


@pytest.mark.parametrize(
    ("mode", "corner", "scaling", "aim", "sleep"),
    [
        ("burst", 0xA0, 0, 0x10, 40),
        ("sustained_high_performance", 0xA0, 0, 0x10, 40),
        ("high_performance", 0x80, 0, 0x10, 100),
        ("balanced", 0x70, 1, 0x10, 1000),
        ("low_balanced", 0x60, 1, 0x10, 1000),
        ("high_power_saver", 0x50, 1, 0x10, 1000),
        ("power_saver", 0x40, 1, 0x10, 1000),
        ("low_power_saver", 0x30, 1, 0x10, 1000),
        ("extreme_power_saver", 0x10, 1, 0x4, 1000),
    ],
)
def test_each_mode_votes_as_in_onnxruntime(npu, mode, corner, scaling, aim, sleep):
    npu.session(ANY_ROWS, htp_performance_mode=mode).close()
    polling = ["polling 9999", "polling 0"] if mode == "burst" else []
    clocks = f"clocks {corner} scaling {scaling} mode {aim} sleep {sleep}"
    assert npu.journal("clocks", "polling", "withdrawn") == [clocks, *polling, "withdrawn"]


def votes(npu):
    kinds = "clocks", "polling", "latency", "withdrawn", "execute"
    return [" ".join(line.split()[:2]).removesuffix(" plain") for line in npu.journal(*kinds)]


def test_a_runs_vote_holds_for_that_run(npu):
    with npu.session(performance_mode="balanced", rpc_control_latency=200) as session:
        assert votes(npu) == ["clocks 112", "latency 200"]
        for key in ("perf_mode", "htp_perf_mode"):
            serve(session, **{key: "burst"}, rpc_control_latency="50")
            assert votes(npu) == [
                *("clocks 160", "latency 50", "polling 9999", "execute"),
                *("clocks 112", "latency 200", "polling 0"),
            ]
        serve(session, perf_mode="default")
        assert votes(npu) == ["withdrawn", "latency 200", "execute", "clocks 112"]
        serve(session, htp_perf_mode_post_run="power_saver")
        serve(session)
        assert votes(npu) == ["execute", "clocks 64", "execute"]
    assert votes(npu) == ["latency 0", "withdrawn"]


def test_the_most_demanding_session_decides(npu):
    with npu.session(ANY_ROWS, performance_mode="burst"):
        assert votes(npu) == ["clocks 160", "polling 9999"]
        for mode in ("burst", "power_saver"):
            npu.session(ANY_ROWS, performance_mode=mode).close()
        assert votes(npu) == []


def test_a_chip_that_cannot_poll_or_refuses_votes_still_runs(npu, caplog):
    npu.set(soc=93, architecture=68)
    npu.session(ANY_ROWS, performance_mode="burst").close()
    assert votes(npu) == ["clocks 160", "withdrawn"]
    npu.set(refuses_votes=1)
    with npu.session(performance_mode="burst") as session:
        assert serve(session) == ("qnn",)
    assert "the NPU refuses the vote 'burst'" in caplog.text


@pytest.mark.parametrize(
    "entry", [{"perf_mode": "fast"}, {"rpc_control_latency": "-1"}, {"lora_config": "lora.txt"}]
)
def test_bad_run_options(npu, entry):
    with (
        npu.session() as session,
        pytest.raises(epkit.InvalidOption, match=f"qnn.{next(iter(entry))}"),
    ):
        serve(session, **entry)


def test_the_priority_reaches_compiled_and_restored_contexts(npu):
    for priority in ("low", "normal", "high"):
        npu.session(qnn_context_priority=priority).close()
    happened = npu.journal("priority", "compile", "restore")
    assert happened == ["priority 0", "compile", "restore", "priority 200", "restore"]


@pytest.mark.parametrize(("room", "options"), [(3, {}), (100, {"max_contexts": 3})])
def test_many_shapes_in_many_threads_fit_in_a_few_contexts(npu, room, options, caplog):
    npu.set(room=room)
    first, second = (npu.session(ANY_ROWS, **options) for _ in range(2))
    with first, second, ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            served = pool.map(serve, [first, second] * 5, [1, 2, 3, 4, 5] * 2)
            assert set(served) == {("qnn",)}
    assert max(npu.journal("contexts")) == "contexts 3"
    assert caplog.text.count("idle graphs are unloaded") == 1


def test_the_graph_that_has_been_idle_longest_is_unloaded(npu):
    with npu.session(ANY_ROWS, max_contexts=2) as session:
        for rows in (1, 2, 1, 3, 1, 2):
            serve(session, rows)
    assert npu.journal("compile", "restore") == ["compile"] * 3 + ["restore"]


def test_partitions_share_one_spill_fill_buffer_that_fits_the_largest(npu):
    feeds, weights = {"x": normal(1, 4, 4)}, {"w": normal(1, 4096)}
    model = model_of("a = Tanh(x) b = Det(a) y = MatMul(b, w)", feeds, weights)
    provider = npu.provider(enable_htp_spill_fill_buffer="1")
    for _ in ("compiled", "cached"):
        with epkit.InferenceSession(model, providers=[provider, "cpu"]) as session:
            for _ in range(2):
                (y,) = session.run(None, feeds)
            assert session.last_run.providers == ("qnn", "cpu")
        expected = np.linalg.det(np.tanh(feeds["x"])) @ weights["w"]
        np.testing.assert_allclose(y, expected, atol=0.01)
        assert [line.split()[0] for line in npu.journal("leads", "joins")] == ["leads", "joins"]


def test_levels_follow_a_tracer_that_comes_and_goes_during_runs(npu):
    tracers = []

    def come():
        tracers.append(attach(os.getpid(), log_level=logging.DEBUG, profile=ProfileLevel.KERNELS))

    with npu.session() as session:
        npu.journal()
        for action in (come, None, lambda: tracers.pop().detach(), None):
            npu.before_execute(action)
            serve(session)
    assert npu.journal("log", "execute") == [
        *("log 4", "execute plain", "execute profiled"),
        *("log 1", "execute profiled", "execute plain"),
    ]
