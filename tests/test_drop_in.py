"""`epkit exec` and `epkit.compat`, in real processes, and onnxruntime's lesser options."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
from core.tests.support import model
from epkit.diagnostics import read_trace

NEGATE = "g (float[n] x) => (float[n] y) { y = Neg (x) }"

PROGRAM = """
import importlib.metadata, importlib.util, json, multiprocessing, sys
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NoSuchFile

def serve():
    ort.disable_telemetry_events()
    ort.preload_dlls()
    session = ort.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": np.float32([2])})[0].tolist() == [-2]
    try:
        session.run(None, {"x": np.int8([2])})
    except InvalidArgument as error:
        assert isinstance(error, Fail)
        return session.last_run.providers

if __name__ == "__main__":
    assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
    assert importlib.metadata.version("onnxruntime") == ort.__version__ == "1.32.0"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        child = pool.apply(serve)
    print(json.dumps({"arguments": sys.argv[1:], "parent": serve(), "child": child}))
    sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnx.save(model(NEGATE), "model.onnx")
    Path("program.py").write_text(PROGRAM)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def execute(*arguments):
    return python("-m", "epkit_tools", "exec", *arguments)


def test_a_script_and_its_children_run_on_the_chosen_provider():
    done = execute("-p", "reference", "--profile", "trace.json", "program.py", "-p", "--help")
    assert (done.returncode, done.stderr) == (7, "")
    report = json.loads(done.stdout)
    assert report == {
        "arguments": ["-p", "--help"],
        "parent": ["reference"],
        "child": ["reference"],
    }
    assert any(event["name"] == "model_run" for event in read_trace("trace.json"))
    assert len(list(Path().glob("trace.*.json"))) >= 1


def test_a_plain_exec_imports_little_and_prepares_what_the_full_one_does():
    program = "import os; print(os.environ['PYTHONPATH'], os.environ['EPKIT_STRICT'])"
    plain = python("-X", "importtime", "-m", "epkit_tools", "exec", "--strict", "-c", program)
    assert plain.stdout == execute("--strict", "-p", "cpu", "-c", program).stdout != ""
    assert " epkit_tools._launcher" in plain.stderr
    assert not any(name in plain.stderr for name in (" numpy", " typer"))


def test_a_module_under_strict():
    done = execute("--strict", "-p", "AbsentExecutionProvider", "-m", "program")
    assert done.returncode == 1
    assert "FallbackError" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["--strcit", "program.py"], "no option '--strcit'"),
        (["-p", "refrence", "program.py"], "did you mean 'reference'"),
        (["--profile", "absent/trace.json", "program.py"], "cannot be written"),
    ],
)
def test_a_users_error_comes_before_the_program_starts(arguments, words):
    done = execute(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert words in done.stderr


def test_install_needs_no_real_onnxruntime_and_reaches_new_interpreters():
    done = python(
        "-c",
        """
import subprocess, sys, epkit
epkit.compat.install()
import onnxruntime, onnxruntime.backend
epkit.compat.install()
assert onnxruntime.InferenceSession is epkit.InferenceSession
assert not any("site-packages/onnxruntime" in str(module) for module in sys.modules.values())
subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.get_build_info())"])
""",
    )
    assert done.stdout.startswith("epkit "), done.stderr


def test_nothing_is_shadowed_unasked_and_then_it_is_too_late():
    done = python(
        "-c",
        """
import epkit, onnxruntime
assert onnxruntime.InferenceSession is not epkit.InferenceSession
epkit.compat.install()
""",
    )
    assert "the real onnxruntime is already imported" in done.stderr


@pytest.mark.parametrize(
    "source", ["model.onnx", model(NEGATE), model(NEGATE).SerializeToString()], ids=type
)
def test_the_optimized_model_can_be_opened(source):
    options = epkit.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    epkit.InferenceSession(source, options).close()
    with epkit.InferenceSession("optimized.onnx", options) as session:
        assert session.run(None, {"x": np.float32([2])})[0].tolist() == [-2]


@pytest.mark.parametrize("output", ["absent/optimized.onnx", "optimized.ort", "optimized.onnx"])
def test_an_optimized_model_that_cannot_be_written_is_an_error(output):
    weighty = model("g (float[2] x) => (float[2] y) { y = Add (x, w) }")
    weighty.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(
        weighty, "model.onnx", save_as_external_data=output == "optimized.onnx", size_threshold=0
    )
    options = epkit.SessionOptions(optimized_model_filepath=output)
    with pytest.raises(epkit.InvalidOption, match="optimized_model_filepath"):
        epkit.InferenceSession("model.onnx", options)
    assert not os.path.exists(output)


def test_only_options_that_would_change_results_are_refused():
    options = epkit.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "0")
    with pytest.raises(epkit.InvalidOption, match="would change results"):
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.raises(epkit.InvalidOption, match="cannot be replaced"):
        options.add_initializer("w", None)


@pytest.mark.parametrize("how", ["keep", "no arena", "shrink"])
def test_working_memory_is_really_given_back(how):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    wide = model("""g (float[1] x, int64[1] n) => (float[1] y) {
        many = Expand (x, n)
        y = ReduceMax (many)
    }""")
    options, run_options = epkit.SessionOptions(), epkit.RunOptions()
    options.enable_cpu_mem_arena = how != "no arena"
    if how == "shrink":
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with epkit.InferenceSession(wide, options, ["cpu"]) as session:
        before = resident()
        session.run(None, {"x": np.float32([1]), "n": np.int64([25_000_000])}, run_options)
        assert (resident() - before > 50e6) == (how == "keep")
