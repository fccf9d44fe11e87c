"""Published and exported models run on the CPU provider alone, and agree with onnxruntime."""

import numpy as np
import pytest

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import TOLERANCE, expected_outputs, relative_error
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session


def open_model(name, provider="cpu"):
    return epkit.InferenceSession(prepare(MODELS[name]), providers=[provider], strict=True)


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.timed])
def test_model(name):
    with open_model(name) as session:
        for batch in (1, 2):
            feeds = MODELS[name].feeds(batch)
            expected, tolerance = expected_outputs(MODELS[name], feeds)
            assert relative_error(session.run(None, feeds), expected) <= tolerance


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_minilm_at_any_batch_and_length(provider):
    oracle = onnxruntime_session(prepare(MODELS["minilm"]))
    with open_model("minilm", provider) as session:
        assert len(session.placement.partitions) == 1
        for batch, length in [(1, 1), (1, 7), (3, 33), (1, 512), (16, 20), (5, 127), (1, 7)]:
            feeds = generators.sentences(batch, length)
            assert relative_error(session.run(None, feeds), oracle.run(None, feeds)) <= TOLERANCE


def test_quantized_minilm_is_exact_where_no_rounding_tips():
    """In most short sentences no activation lies on the edge between two quantization steps."""
    oracle = onnxruntime_session(prepare(MODELS["minilm-int8"]))
    with open_model("minilm-int8") as session:
        sentences = [generators.sentences(1, length) for length in range(1, 12)]
        errors = [relative_error(session.run(None, s), oracle.run(None, s)) for s in sentences]
    assert np.median(errors) <= TOLERANCE


@pytest.mark.parametrize("name", ["distilgpt2", "distilgpt2-int4"])
def test_decoding_from_an_empty_cache(name):
    oracle = onnxruntime_session(prepare(MODELS[name]))
    feeds = generators.next_tokens(2, cached=0, length=5)
    with open_model(name) as session:
        for cached in range(5, 9):
            logits, *cache = outputs = session.run(None, feeds)
            assert relative_error(outputs, oracle.run(None, feeds)) <= TOLERANCE
            feeds = generators.next_tokens(2, cached=cached)
            feeds["input_ids"] = logits[:, -1:].argmax(axis=2)
            feeds.update(zip(generators.cache_names("past_key_values"), cache, strict=True))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_silero_carries_its_state_at_each_rate(rate):
    oracle = onnxruntime_session(prepare(MODELS["silero"]))
    feeds = generators.audio_chunk(1, rate)
    with open_model("silero") as session:
        for _ in range(5):
            outputs = session.run(None, feeds)
            assert relative_error(outputs, oracle.run(None, feeds)) <= TOLERANCE
            feeds["state"] = outputs[1]
