"""The Ray example, run as a user would run it: `make cluster`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
from onnx import numpy_helper
from pyarrow import parquet

from core.tests.support import model

SCRIPT = Path(__file__).parents[2] / "examples/ray_scoring/score.py"
FILES, ROWS = 24, 500
TIMEOUT = 600

_chance = np.random.default_rng(0)
FEATURES = _chance.standard_normal((FILES * ROWS, 16), np.float32)
WEIGHTS = _chance.standard_normal(16, np.float32) / 4


@pytest.fixture
def job(tmp_path):
    """The model and the dataset, in a folder."""
    scorer = model("g (float[n, 16] x) => (float[n] score) { s = MatMul(x, w)  score = Tanh(s) }")
    scorer.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    onnx.save(scorer, tmp_path / "model.onnx")
    (tmp_path / "rows").mkdir()
    for number, ids in enumerate(np.split(np.arange(len(FEATURES)), FILES)):
        table = pa.table({"id": ids, "x": list(FEATURES[ids])})
        parquet.write_table(table, tmp_path / f"rows/{number}.parquet")
    return tmp_path


@pytest.mark.parametrize("killed", ["worker", "machine"])
def test_workers_choose_by_their_hardware_and_every_row_is_scored_once(machines, job, killed):
    with_chip = machines.add(TEST_CHIP=str(job))
    machines.add()
    command = [sys.executable, SCRIPT, job / "model.onnx", job / "rows", job / "scores"]
    command += ["-p", "chip", "-p", "cpu", "--address", machines.address, "--cpus", "2"]
    log, victim = job / "log", job / "victim"
    with log.open("w") as output:
        scoring = subprocess.Popen([*command, "--batch", str(ROWS)], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not victim.is_symlink():
            assert scoring.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        if killed == "worker":
            os.kill(int(os.readlink(victim)), signal.SIGKILL)
        else:
            machines.kill(with_chip)
            machines.add()
        assert scoring.wait(TIMEOUT) == 0, log.read_text()
    finally:
        scoring.kill()
        scoring.wait()

    scored = parquet.read_table(job / "scores").sort_by("id").to_pydict()
    assert scored["id"] == list(range(len(FEATURES)))
    np.testing.assert_allclose(scored["score"], np.tanh(FEATURES @ WEIGHTS), atol=1e-5)
    # What the chip had finished may be lost with its machine, and be scored again elsewhere.
    served = set(scored["providers"])
    assert served == {"chip+cpu", "cpu"} or (killed == "machine" and served == {"cpu"})
    assert "this machine has no chip" in log.read_text()
