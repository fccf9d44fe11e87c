"""Published and exported models run on the CPU provider alone, and agree with onnxruntime."""

import pytest

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import (
    TOLERANCE,
    expected_of_quantized,
    expected_outputs,
    relative_error,
    tolerance_of,
)
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session


def open_model(name, provider="cpu"):
    return epkit.InferenceSession(prepare(MODELS[name]), providers=[provider], strict=True)


def check_model(name, cases, oracle_error=0):
    tolerance = tolerance_of(MODELS[name]) + oracle_error
    with open_model(name) as session:
        for feeds in cases:
            expected = expected_outputs(MODELS[name], feeds)
            assert relative_error(session.run(None, feeds), expected) <= tolerance


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.timed])
def test_model(name):
    check_model(name, map(MODELS[name].feeds, (1, 2)))


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.longest])
def test_longest_input(name):
    model = MODELS[name]
    check_model(name, (make() for make in model.longest), model.oracle_error)


def test_quantized_resnet18():
    model, feeds = prepare(MODELS["resnet18-int8"]), generators.images(1)
    with open_model("resnet18-int8") as session:
        assert (
            relative_error(session.run(None, feeds), expected_of_quantized(model, feeds))
            <= TOLERANCE
        )


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_minilm_at_any_batch_and_length(provider):
    oracle = onnxruntime_session(prepare(MODELS["minilm"]))
    with open_model("minilm", provider) as session:
        assert len(session.placement.partitions) == 1
        for batch, length in [(1, 1), (1, 7), (3, 33), (1, 512), (16, 20), (5, 127), (1, 7)]:
            feeds = generators.sentences(batch, length)
            assert relative_error(session.run(None, feeds), oracle.run(None, feeds)) <= TOLERANCE


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
def test_minilm_breaks_no_rule_in_a_checked_session(provider, monkeypatch):
    oracle = onnxruntime_session(prepare(MODELS["minilm"]))
    monkeypatch.setenv("EPKIT_CHECK_PROVIDERS", "1")
    with open_model("minilm", provider) as session:
        for batch, length in [(1, 7), (3, 33), (1, 7)]:
            feeds = generators.sentences(batch, length)
            assert relative_error(session.run(None, feeds), oracle.run(None, feeds)) <= TOLERANCE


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
