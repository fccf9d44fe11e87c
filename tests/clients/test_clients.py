"""Unmodified programs give onnxruntime's answers on epkit, with no fallback and no new warning."""

import subprocess

import numpy as np
import pytest

from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.clients import CLIENTS, command
from benchmarks.processes import ROOT

# On a short file onnxruntime's score is itself 3e-4 from that of the model in double precision.
LOOSER = {("magika", "scores"): 1e-3}


def run(name, output, *, on_epkit):
    arguments = command(name, output, on_epkit=on_epkit)
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    answers = dict(np.load(output))
    assert str(answers.pop("runtime")).startswith("epkit") == on_epkit
    del answers["seconds"]
    return answers, done.stderr


@pytest.mark.parametrize("name", CLIENTS)
def test_client(name, tmp_path):
    expected, _ = run(name, tmp_path / "expected.npz", on_epkit=False)
    actual, complaints = run(name, tmp_path / "actual.npz", on_epkit=True)
    assert complaints == ""
    for key, answer in expected.items():
        assert answer.size
        if answer.dtype.kind == "U":
            assert actual[key].tolist() == answer.tolist()
        else:
            limit = LOOSER.get((name, key), TOLERANCE)
            assert relative_error([actual[key]], [answer]) <= limit, key
