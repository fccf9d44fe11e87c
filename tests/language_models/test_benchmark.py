"""`make bench-llm` fails on a wrong answer or a failed runtime, and marks a missed target."""

import shutil

import numpy as np
import pytest
import tokenizers

from benchmarks.llm import harness, run
from benchmarks.llm.figures import Figure, Target, as_table
from benchmarks.llm.models import prepare

BRIEFLY = ["--turns", "1", "--threads", "1", "--runtimes", "epkit", "onnxruntime"]


@pytest.fixture(autouse=True)
def _tiny_model_for_smollm2(tmp_path, monkeypatch):
    folder = shutil.copytree(prepare("tiny-llama-fp32"), tmp_path / "llm" / "smollm2-fp32")
    words = sorted(set(harness.TEXT.read_text().split()))
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copytree(folder, tmp_path / "llm" / "smollm2-int4")
    monkeypatch.setenv("EPKIT_MODELS", str(tmp_path))


def test_right_answers_pass(capsys):
    assert run.main(["float-greedy", "batch-prompt", *BRIEFLY]) == 0
    greedy, prompt = capsys.readouterr().out.splitlines()[-2:]
    assert [cell.strip() for cell in greedy.split("|")[2:5]] == ["64", "64", "1.000x"]
    assert prompt.endswith(("met |", "MISSED |"))


def test_wrong_logits_fail_the_run(monkeypatch, capsys):
    load = np.load
    monkeypatch.setattr(np, "load", lambda path: load(path) * (2 if path.stem == "epkit" else 1))
    assert run.main(["batch-prompt", *BRIEFLY]) == 1
    assert "epkit's logits have a relative error of 1," in capsys.readouterr().out


def test_a_runtime_that_fails_fails_the_run(monkeypatch, capsys):
    monkeypatch.setenv("EPKIT_PROVIDERS", "misspelt")
    assert run.main(["batch-prompt", "float-greedy", *BRIEFLY]) == 1
    printed = capsys.readouterr().out
    assert "epkit failed on smollm2-int4" in printed
    assert "epkit failed on smollm2-fp32" in printed


@pytest.mark.parametrize(("ratio", "result"), [(0.9, "MISSED"), (1, "met"), (1.1, "MISSED")])
def test_a_target_is_met_or_missed(ratio, result):
    figure = Figure("cost", {"epkit": 1}, 0, ratio, Target("the peer", 0.95, 1.05))
    assert as_table([figure], ["epkit"]).endswith(f" {result} |")
