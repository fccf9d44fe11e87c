"""Real models are one partition on the CUDA provider. No kernel runs, so any driver will do."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.catalog import MODELS
from benchmarks.llm import models as language_models
from benchmarks.rewrites import REWRITES

pytest.importorskip("epkit_cuda")

WITH_DRIVER = Path(__file__).parents[2] / "providers/cuda/tests/cuda_driver.py"
PROGRAM = """
import sys, epkit
session = epkit.InferenceSession(sys.argv[1], providers=["cuda", "cpu"])
print(*(partition.provider for partition in session.placement.partitions))
"""


def partitions_of(path):
    """In a process of its own: the stand-in would be a GPU to every other test."""
    command = [sys.executable, WITH_DRIVER, sys.executable, "-c", PROGRAM, path]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


@pytest.mark.parametrize("precision", language_models.PRECISIONS)
def test_smollm2(precision):
    assert partitions_of(language_models.prepare(f"smollm2-{precision}") / "model.onnx") == ["cuda"]


@pytest.mark.parametrize("rewrite", ["transformer", "transformer-float16", "extended"])
def test_minilm_as_onnxruntime_optimises_it(rewrite, tmp_path):
    path = tmp_path / "rewritten.onnx"
    REWRITES[rewrite](MODELS["minilm"], path)
    assert partitions_of(path) == ["cuda"]
    path.unlink()
