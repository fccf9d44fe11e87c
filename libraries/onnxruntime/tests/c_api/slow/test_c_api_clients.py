"""Other people's programs give onnxruntime's answers, unmodified: `make native-clients`."""

import json
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.c_api_speed import NATIVE_CLIENTS, QUESTION, genai_on_both
from benchmarks.catalog import MODELS
from benchmarks.llm.models import FAMILIES, folder_of
from epkit.diagnostics import read_trace

SOUNDS = "_^$ !'(),-.:;?abcdefhijklmnopqrstuvwxyz"
"""The first of a piper voice's tokens, in order."""


@pytest.fixture
def on_both(run, tmp_path):
    """Runs `command(label)` plainly, and under `epkit exec`. The trace shows who did the work."""

    def run_twice(command, **variables):
        trace = tmp_path / "trace.json"
        theirs = run(*command("theirs"), **variables)
        ours = run(*command("ours"), under=["--strict", "--profile", trace], **variables)
        assert any(event["name"] == "model_run" for event in read_trace(trace))
        return theirs.stdout, ours.stdout

    return run_twice


def test_genai_chats(tmp_path):
    with genai_on_both(folder_of("smollm2-int4"), tmp_path) as workers:
        theirs, ours = (worker.ask([QUESTION, 7]) for worker in workers)
    assert ours["text"] == theirs["text"]
    assert "Paris" in ours["text"]


@pytest.mark.parametrize("family", FAMILIES)
def test_genai_generates_the_same_tokens(tmp_path, family):
    with genai_on_both(folder_of(f"tiny-{family}-fp32"), tmp_path) as workers:
        theirs, ours = (worker.ask([[1, 17, 300, 42, 99], 24]) for worker in workers)
    assert len(ours["tokens"]) == 24
    assert ours["tokens"] == theirs["tokens"]


def test_sherpa_speaks(on_both, tmp_path):
    voice = onnx.load(MODELS["piper"].path)
    about = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us"}
    onnx.helper.set_model_props(voice, about | {"n_speakers": "1", "sample_rate": "22050"})
    onnx.save(voice, tmp_path / "voice.onnx")
    (tmp_path / "tokens").write_text("".join(f"{x} {n}\n" for n, x in enumerate(SOUNDS)))
    (tmp_path / "lexicon").write_text("hello h e l o u\nworld w e r l d\n")

    on_both(
        lambda label: [
            NATIVE_CLIENTS / "bin/sherpa-onnx-offline-tts",
            f"--vits-model={tmp_path / 'voice.onnx'}",
            *(f"--vits-{name}={tmp_path / name}" for name in ("tokens", "lexicon")),
            *("--vits-noise-scale=0", "--vits-noise-scale-w=0"),
            f"--output-filename={tmp_path / label}",
            "hello world " * 5,
        ],
        LD_LIBRARY_PATH=NATIVE_CLIENTS / "sherpa_onnx/lib",
    )
    theirs, ours = (samples_of(tmp_path / label) for label in ("theirs", "ours"))
    assert len(ours) == len(theirs) > 10_000
    assert np.abs(theirs).max() > 1000
    assert np.abs(ours - theirs).max() <= 1


def samples_of(path):
    with wave.open(str(path)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16).astype(int)


def test_node_embeds(on_both):
    command = ["node", Path(__file__).with_name("embed.js"), MODELS["minilm"].path]
    printed = on_both(lambda _: command, NODE_PATH=NATIVE_CLIENTS / "node_modules")
    theirs, ours = map(json.loads, printed)
    assert ours["described"] == theirs["described"]
    assert len(ours["values"]) == 2 * 4 * 384
    np.testing.assert_allclose(ours["values"], theirs["values"], atol=2e-5)
