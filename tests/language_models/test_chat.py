"""The chat example, and the code on the page about language models."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.llm.decoders import OnnxModel
from benchmarks.llm.models import FAMILIES, prepare
from benchmarks.processes import ROOT

EXAMPLE = ROOT / "examples/chat/chat.py"


def chat(folder, *lines, options=()):
    command = [sys.executable, EXAMPLE, folder, *options]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)


def test_it_answers_and_remembers():
    lines = ["What is the capital of France?", "And of Italy?"]
    done = chat(prepare("smollm2-int4"), *lines, options=["--capacity=256", "--max-tokens=12"])
    assert done.returncode == 0, done.stderr
    assert re.search("Paris.*\n.*Rome", done.stdout), done.stdout


def test_a_chat_that_outgrows_its_capacity_ends_with_a_message():
    done = chat(prepare("smollm2-int4"), "Hello", options=["--capacity=8"])
    assert done.returncode == 1
    assert "capacity of 8 tokens" in done.stderr


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def greedy_on_onnxruntime(folder, prompt, steps):
    decoder = OnnxModel.open("onnxruntime", folder, threads=1).decoder(1, capacity=None)
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(decoder.feed(np.int64([tokens[decoder.length :]]))[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "phi3-longrope"])
def test_a_prompt_may_continue_the_cache_or_replace_it(family, example):
    """LongRoPE is left out: its cached keys depend on the length at which they were computed."""
    folder = prepare(f"tiny-{family}-fp32")
    decoder = example["Decoder"](folder, capacity=64)
    decoder.stop_tokens = []
    first = [5, 6, 7, 8]
    answer = greedy_on_onnxruntime(folder, first, 10)
    for prompt in (first, [*first, *answer, 9, 10], [11, 12]):
        assert list(decoder.generate(prompt, 10)) == greedy_on_onnxruntime(folder, prompt, 10)


def test_the_code_in_the_manual_decodes(tmp_path, monkeypatch):
    folder = prepare("smollm2-fp32")
    (tmp_path / "smollm2").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/language-models.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(code, names)
    decoder = OnnxModel.open("onnxruntime", folder).decoder(1, capacity=None)
    expected = decoder.feed(np.int64([names["tokens"][:-1]]))
    assert relative_error([names["logits"][0, -1]], [expected[0, -1]]) <= TOLERANCE
