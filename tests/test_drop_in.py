"""`epkit exec` and `epkit.compat`, in real processes."""

import json
import subprocess
import sys
import zipapp
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import epkit_onnxruntime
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
        *([name, "pass"] for name in ("./link", "app", "app.pyz", "faulty.py")),
        ["-m", "absent"],
        ["-m"],
    ],
    ids=" ".join,
)
def test_a_program_sees_and_ends_what_it_would_under_python(program, safe_path, monkeypatch):
    Path("app").mkdir()
    Path("app/__main__.py").write_text(SELF_PORTRAIT)
    Path("link").symlink_to("app/__main__.py")
    Path("faulty.py").write_text("def (")
    zipapp.create_archive("app", interpreter="python3")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYTHONSAFEPATH", safe_path)
    ours = execute(*program)
    monkeypatch.setenv("PYTHONPATH", str(Path(epkit_onnxruntime.__file__).with_name("on-path")))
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


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs the real onnxruntime")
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
