"""With `precision = "bfloat16"`, real models stay within 2% of their float32 results.

Where the processor has no instructions for it, the portable loops round just as those would.
"""

import pytest

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import expected_outputs, relative_error
from benchmarks.catalog import MODELS
from benchmarks.measurement import BFLOAT16_TOLERANCE
from benchmarks.prepare import prepare
from epkit_cpu import _bfloat16

NAMES = ["minilm", "vit", "resnet50", "mobilenetv2", "distilgpt2", "piper"]


@pytest.fixture(autouse=True)
def _arithmetic_in_bfloat16(monkeypatch):
    epkit.provider_status("cpu")
    if _bfloat16.support().method != "instructions":
        monkeypatch.setattr(_bfloat16, "support", lambda: _bfloat16.Support("portable"))


def error_of(name, feeds):
    providers = [("cpu", {"precision": "bfloat16"})]
    with epkit.InferenceSession(prepare(MODELS[name]), providers=providers, strict=True) as session:
        return relative_error(session.run(None, feeds), expected_outputs(MODELS[name], feeds))


@pytest.mark.parametrize("name", NAMES)
def test_model(name):
    error = error_of(name, MODELS[name].feeds(1))
    print(f"{name}: {error:.2%}")
    assert 1e-4 < error < BFLOAT16_TOLERANCE


def test_a_prompt():
    error = error_of("distilgpt2", generators.next_tokens(1, cached=0, length=128))
    print(f"distilgpt2, a prompt: {error:.2%}")
    assert 1e-4 < error < BFLOAT16_TOLERANCE
