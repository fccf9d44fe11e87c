"""What must hold of the installed wheels on Windows, beside the tests that every system passes."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
import epkit_cpu
from epkit.diagnostics import read_trace
from epkit_cpu import _native

SQUARE = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[n, n] x) => (float[n, n] y) { y = MatMul (x, x) }"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def diagnose(name, **options):
    report = json.loads(output_of("epkit", "doctor", "-p", name, "--json", **options))
    return next(provider for provider in report["providers"] if provider["name"] == name)


def test_the_wheels_are_under_test_and_not_the_sources():
    assert all(Path(each.__file__).is_relative_to(sys.prefix) for each in (epkit, epkit_cpu))


def test_the_demo():
    assert " are right (9" in output_of("epkit", "demo")


def test_the_best_kernels_that_the_processor_has_are_chosen():
    has = np._core._multiarray_umath.__cpu_features__
    usable = _native.instruction_sets()
    assert ("avx2" in usable) == (has["AVX2"] and has["FMA3"])
    assert ("avx512" in usable) == (has["AVX512_SKX"] and has["AVX512VNNI"])


def test_the_build_has_an_identity():
    assert len(_native.build_id()) == 16
    assert any(_native.build_id())


def test_kernels_are_timed_on_pythons_clock(tmp_path):
    x = np.ones((64, 64), np.float32)
    session = epkit.InferenceSession(onnx.parser.parse_model(SQUARE), providers=["cpu"])
    with session, session.profile(tmp_path / "trace.json"):
        start = time.perf_counter_ns()
        session.run(None, {"x": x})
        duration = time.perf_counter_ns() - start
    events = list(read_trace(tmp_path / "trace.json"))
    (run,) = (event for event in events if event["name"] == "model_run")
    (kernel,) = (event for event in events if event.get("cat") == "Node")
    assert 0 < kernel["dur"] <= run["dur"] <= duration / 1000 + 1
    assert run["ts"] <= kernel["ts"] <= run["ts"] + run["dur"]


@pytest.mark.parametrize("name", ["cpu", "ort", "reference"])
def test_the_doctor_finds_that_it_computes(name):
    assert diagnose(name)["computes"]
