"""Unmodified programs give onnxruntime's answers on epkit, with no fallback and no new warning."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.clients import CLIENTS, environment, python_arguments
from benchmarks.processes import ROOT

# docs/migration.md gives the reasons.
LOOSER = {"magika": {"scores": 1e-3}, "kokoro-onnx": {"decibels": 0.2}}


def run(program, output, *, on_epkit, needs_torch):
    done = subprocess.run(
        [sys.executable, *python_arguments(*program, output, on_epkit=on_epkit)],
        cwd=ROOT,
        env=environment(needs_torch=needs_torch),
        input="",
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    answers = dict(np.load(output))
    assert str(answers.pop("runtime")).startswith("epkit") == on_epkit
    return answers, set(done.stderr.splitlines())


def compare(program, folder, *, needs_torch, limits):
    """Gives the lines that only epkit's side printed to standard error."""
    expected, usual = run(program, folder / "theirs.npz", on_epkit=False, needs_torch=needs_torch)
    actual, complaints = run(program, folder / "ours.npz", on_epkit=True, needs_torch=needs_torch)
    assert actual.keys() == expected.keys()
    for key, answer in expected.items():
        assert answer.size
        if answer.dtype.kind == "U":
            assert actual[key].tolist() == answer.tolist()
        else:
            assert relative_error([actual[key]], [answer]) <= limits.get(key, TOLERANCE), key
    return complaints - usual


@pytest.mark.parametrize("name", CLIENTS)
def test_client(name, tmp_path):
    program, needs_torch = ("benchmarks.clients", name), CLIENTS[name].needs_torch
    assert not compare(program, tmp_path, needs_torch=needs_torch, limits=LOOSER.get(name, {}))


def test_exporting_optimizing_and_quantizing_in_one_process(tmp_path):
    """The quantizer turns on all logs, so standard error is not compared."""
    compare(["tests.clients.hugging_face_tools"], tmp_path, needs_torch=True, limits={})
