"""The plugin in processes of its own: under a C program, on many threads, and at their exit."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.plugin_hosts import complaints
from core.tests.support import floats, model
from libraries.onnxruntime.tests.plugin.hosting import THEIR_CPU, placed, write_readme_provider
from tests.systems import not_on_windows

X = floats(-1, 2, -3, 4)
RESULT = [0, -2, 0, -4]

FAILING = """
from epkit import sdk

@sdk.hookimpl
def epkit_capability(nodes):
    return [sdk.Claim(node) for node in nodes]

@sdk.hookimpl
def epkit_compile():
    def run(inputs, context):
        raise sdk.DeviceError("it is too hot")
    return run
"""

PROGRAM = """
import sys, threading
import numpy as np, onnxruntime, epkit_onnxruntime

onnxruntime.register_execution_provider_library("cpu", epkit_onnxruntime.get_library_path())
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 3
devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == "cpu"]
options.add_provider_for_devices(devices, {})
session = onnxruntime.InferenceSession(sys.argv[1], options)
assert session.get_providers()[0] == "cpu" and "epkit" not in onnxruntime.__file__
feeds = {"x": np.float32([-1, 2, -3, 4])}
def run():
    assert session.run(None, feeds)[0].tolist() == [0, -2, 0, -4]
run()
"""

ENDINGS = {
    "threads": """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda _: run(), range(2000)))
""",
    "unregistered": """
onnxruntime.unregister_execution_provider_library("cpu")
run()
del session
""",
    "in flight": """
feeds = {"x": np.ones(1 << 20, np.float32)}
for _ in range(500):
    session.run_async(None, feeds, lambda results, data, error: None, None)
""",
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(model("g (float[n] x) => (float[n] y) { a = Relu(x)  y = Neg(a) }"), path)
    return path


def assert_clean(outcome):
    assert (outcome.status, outcome.stderr) == (0, ""), outcome.stdout
    np.testing.assert_array_equal(outcome.outputs, [RESULT])


@not_on_windows("the oldest release is fetched for Linux only")
def test_the_readmes_provider_under_c_in_the_oldest_release(
    c_host, onnxruntime_cpp, path, tmp_path, monkeypatch
):
    # The sanitizers preload the system's C++ library, which is too old for conda-forge's build.
    own = str(onnxruntime_cpp / "lib/libstdc++.so.6")
    monkeypatch.setenv("LD_PRELOAD", re.sub(r"\S*libstdc\S*", own, os.getenv("LD_PRELOAD", "")))
    provider, library = write_readme_provider(tmp_path), onnxruntime_cpp / "lib/libonnxruntime.so"
    outcome = c_host.run(str(provider), path, [X], library=library)
    assert_clean(outcome)
    assert placed(outcome.groups) == {"rectifier": ["Relu"], THEIR_CPU: ["Neg"]}


@pytest.mark.parametrize("task", ["threads", "sessions", "unregister", "exit"])
def test_under_c(c_host, path, task):
    outcome = c_host.run("cpu", path, [X], task)
    assert_clean(outcome)
    assert placed(outcome.groups) == {"cpu": ["Neg Relu"]}
    assert all(line.endswith("the process is exiting") for line in outcome.lines("log"))


def test_a_c_program_hears_of_a_failover_through_its_logging_function(c_host, path, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    outcome = c_host.run(str(tmp_path / "failing.py"), path, [X])
    np.testing.assert_array_equal(outcome.outputs, [RESULT])
    assert "had a device failure, so epkit's 'cpu' serves: it is too hot" in outcome.lines("log")[0]


def test_a_c_program_gets_a_status_for_an_unknown_provider(c_host, path):
    outcome = c_host.run("cpv", path, [X])
    assert outcome.status == 1
    assert "there is no provider 'cpv'" in outcome.lines("error")[0]


@pytest.mark.parametrize("ending", ENDINGS)
def test_under_python(path, ending):
    command = [sys.executable, "-c", PROGRAM + ENDINGS[ending], path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    lines = complaints(done.stderr).splitlines()
    assert [line for line in lines if "the process is exiting" not in line] == []


def test_epkit_trace_attaches(path, tmp_path):
    # On Windows, a virtual environment's python.exe only starts the process that matters.
    code = PROGRAM + "import os; print(os.getpid(), flush=True)\n"
    code += "while True: run(); threading.Event().wait(0.01)"
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as host:
        try:
            pid = host.stdout.readline().decode().strip()
            trace = [
                "trace",
                pid,
                "--profile",
                "--seconds",
                "0.3",
                "-o",
                tmp_path / "trace.json",
            ]
            subprocess.run([sys.executable, "-m", "epkit", *trace], check=True, timeout=120)
        finally:
            host.kill()
    text = (tmp_path / "trace.json").read_text()
    assert "model.onnx (group 0 in onnxruntime)" in text
    assert any(event.get("name") == "model_run" for event in json.loads(text))
