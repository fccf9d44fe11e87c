"""`epkit exec` and `epkit.compat`, in real processes."""

import json
import subprocess
import sys
import zipapp
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

from core.tests.support import model
from epkit.diagnostics import read_trace
from epkit_onnxruntime._libraries import installed
from tests.systems import HAS_SYMLINKS, needs_symlinks

needs_the_real_one = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs onnxruntime")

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


SELF_PORTRAIT = """
import atexit, os, pickle, signal, sys

class Mine:
    pass

atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine())))))
print(sys.argv, sys.orig_argv, sys.path, __name__, __file__, __package__, type(__loader__))
print(__spec__ and __spec__.name, __builtins__, vars(sys.modules["__main__"]) is globals())
exec(sys.argv[1])
"""
ENDINGS = [
    "pass",
    "sys.exit(3)",
    "sys.exit('no good')",
    "Mine().absent",
    "sys.excepthook = lambda kind, _, tb: print(kind, tb.tb_frame.f_code.co_name); 1 / 0",
    # A shell's background job starts with SIGINT ignored.
    "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)",
]


@pytest.mark.parametrize("safe_path", ["", "1"])
@pytest.mark.parametrize(
    "program",
    [
        *(["app/__main__.py", ending] for ending in ENDINGS),
        *(["-m", "app", ending] for ending in ENDINGS[::3]),
        *([name, "pass"] for name in ("app", "app.pyz", "faulty.py")),
        pytest.param(["./link", "pass"], marks=needs_symlinks),
        ["-m", "absent"],
        ["-m"],
    ],
    ids=" ".join,
)
def test_a_program_sees_and_ends_what_it_would_under_python(program, safe_path, monkeypatch):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(SELF_PORTRAIT)
    if HAS_SYMLINKS:
        Path("link").symlink_to("app/__main__.py")
    Path("faulty.py").write_text("def (")
    zipapp.create_archive("app", interpreter="python3")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYTHONSAFEPATH", safe_path)
    ours = execute(*program)
    monkeypatch.setenv("PYTHONPATH", installed("on-path"))
    plain = python(*program)
    assert plain.stdout or plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )


def test_a_plain_exec_keeps_the_interpreters_options():
    Path("options.py").write_text("import sys; print(sys._xoptions)")
    for program in (["options.py"], ["-m", "options"]):
        assert "kept" in python("-X", "kept", "-m", "epkit_tools", "exec", *program).stdout


@pytest.mark.parametrize(
    ("start", "optimize"), [(["-Om"], 1), (["-O", "-m"], 1), (["-E", "-m"], 0), (["-Im"], 0)]
)
def test_no_option_of_the_interpreter_hides_the_stand_in(start, optimize):
    Path("which.py").write_text(
        "import importlib.util, sys\n"
        "print(sys.flags.optimize, 'on-path' in importlib.util.find_spec('onnxruntime').origin)"
    )
    assert python(*start, "epkit_tools", "exec", "which.py").stdout == f"{optimize} True\n"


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


@needs_the_real_one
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


TOOLS = """
import sys
import numpy as np, onnx, onnxruntime
from onnxruntime import quantization as q
from onnxruntime.capi import _pybind_state, onnxruntime_pybind11_state
from onnxruntime.datasets import get_example
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

rng = np.random.default_rng(0)
x, w = rng.random((4, 64), "f4"), rng.random((64, 64), "f4")
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 18]>
    g (float[n, 64] x) => (float[n, 64] y) { y = MatMul (x, w) }''')
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
make_dim_param_fixed(model.graph, "n", 4)
onnx.save(model, "float.onnx")

class Samples(q.CalibrationDataReader):
    feeds = iter([{"x": x}])
    def get_next(self):
        return next(self.feeds, None)

q.quant_pre_process("float.onnx", "ready.onnx", skip_symbolic_shape=True)
q.quantize_dynamic("ready.onnx", "dynamic.onnx")
q.quantize_static("ready.onnx", "static.onnx", Samples())
for name in ("dynamic", "static"):
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ w, rtol=0.02)
    assert any("Quantize" in node.op for node in session.placement.nodes)
assert onnxruntime.InferenceSession(get_example("sigmoid.onnx")).placement.counts == {"cpu": 1}

packed, scales, zeros = np.zeros((64, 2, 16), "u1"), np.zeros(128, "f4"), np.zeros(64, "u1")
_pybind_state.quantize_matmul_4bits(packed, w, scales, zeros, 32, 64, 64, False)
np.testing.assert_allclose(scales, w.T.reshape(128, 32).max(1) / 15, rtol=1e-5)
assert sys.modules[onnxruntime_pybind11_state.__name__] is onnxruntime_pybind11_state
"""


@needs_the_real_one
def test_the_real_packages_tools_work_with_their_sessions_on_epkit():
    done = execute("--strict", "-c", TOOLS)
    assert done.returncode == 0, done.stderr


SIMPLIFIED = """
import numpy as np, onnx, onnxruntime as ort

def written(text, level, **saving):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(512, "f4"), "w"))
    onnx.save(model, "source.onnx", **saving)
    options = ort.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, "new.onnx"
    ort.InferenceSession("source.onnx", options)
    (y,) = ort.InferenceSession("new.onnx").run(None, {"x": np.zeros(512, "f4")})
    print(y.sum(), *(node.op_type for node in onnx.load("new.onnx").graph.node))

graph = "g (float[512] x) => (float[512] y) { v = Neg (w) \\n y = Add (x, v) }"
usual, levels = '<ir_version: 10, opset_import: ["": 18]>' + graph, ort.GraphOptimizationLevel
written(usual, levels.ORT_ENABLE_BASIC)
written(usual, levels.ORT_ENABLE_EXTENDED, save_as_external_data=True)
written(usual, levels.ORT_ENABLE_ALL)
written(usual.replace("18", str(onnx.defs.onnx_opset_version() + 1)), levels.ORT_ENABLE_BASIC)
"""


@needs_the_real_one
def test_the_real_packages_basic_rewrites_reach_the_file_that_its_tools_ask_for():
    done = execute("-c", SIMPLIFIED)
    assert done.stdout.splitlines() == 2 * ["-512.0 Add"] + 2 * ["-512.0 Neg Add"], done.stderr
    assert done.stderr.count("new.onnx is written as it is") == 1


@needs_the_real_one
@pytest.mark.parametrize("order", ["pack(); run()", "run(); pack()"])
def test_the_quantizers_and_the_provider_ort_share_the_real_extension(order):
    done = execute(
        "-c",
        f"""
import numpy as np, onnxruntime

def pack():
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

def run():
    session = onnxruntime.InferenceSession("model.onnx", providers=["ort"], strict=True)
    print(session.run(None, {{"x": np.float32([2])}})[0], session.last_run.providers)

{order}
""",
    )
    assert done.stdout == "[-2.] ('ort',)\n", done.stderr


def test_without_the_real_package_its_tools_say_what_to_install():
    done = execute(
        "-c",
        """
import os, sys
import epkit, epkit_onnxruntime._profiling
sys.path = [each for each in sys.path if not os.path.isdir(f"{each}/onnxruntime/tools")]
for statement in (
    "import onnxruntime.transformers.optimizer",
    "from onnxruntime import quantization",
    "from onnxruntime.tools import onnx_model_utils",
    "from onnxruntime.datasets import get_example",
    "from onnxruntime.capi._pybind_state import quantize_matmul_4bits",
):
    try:
        exec(statement)
    except ModuleNotFoundError as error:
        print(error)
""",
    )
    messages = done.stdout.splitlines()
    assert len(messages) == 5, done.stderr
    assert all("epkit" in each and "`pip install onnxruntime`" in each for each in messages)
