"""With buckets, a decoder needs few plans on a provider with static shapes, and says the same."""

import numpy as np
import pytest

import epkit
from benchmarks import static_chip
from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.llm.decoders import OnnxModel
from benchmarks.llm.models import FAMILIES, prepare

CAPACITY = 32
PROMPT = [504, 357, 282, 464, 314]
# Padded tokens would enter a recurrent state, or push real ones out of a sliding window's cache.
UNPADDABLE = ("gemma2", "gemma3", "gpt-oss", "lfm2", "lfm2-moe", "qwen3.5", "qwen3.5-moe")
QNN = ("qnn", {"emulate": True})


def open_model(name, provider, **buckets):
    options, folder = epkit.SessionOptions(enable_compile_cache=False), prepare(name)
    for dimension, sizes in buckets.items():
        options.add_dimension_buckets(dimension, sizes)
    session = epkit.InferenceSession(folder / "model.onnx", options, [provider], strict=True)
    return OnnxModel(folder, session, epkit.OrtValue)


def greedy(model, steps=10):
    """The tokens, their logits, and the placements of the plans that served."""
    decoder, fed = model.decoder(1, CAPACITY), PROMPT
    tokens, logits, plans = [], [], set()
    for _ in range(steps):
        logits.append(decoder.feed(np.array([fed]))[0, -1].copy())
        tokens += (fed := [int(logits[-1].argmax())])
        plans.update(map(id, model.session.last_run.specializations))
    return tokens, np.array(logits), plans


@pytest.mark.parametrize("name", ["tiny-llama-fp32", "tiny-llama-int4", "smollm2-fp32"])
@pytest.mark.parametrize("provider", [static_chip.NAME, QNN], ids=["chip", "qnn"])
def test_two_plans_give_the_cpu_providers_tokens(name, provider):
    if provider is QNN and not epkit.provider_status(*QNN).usable:
        pytest.skip("`make qnn` installs the simulator")
    with static_chip.registered():
        model = open_model(name, provider, sequence_length=[1, 8], total_sequence_length=[CAPACITY])
        tokens, _, plans = greedy(model)
    assert tokens == greedy(open_model(name, "cpu"))[0]
    assert len(plans) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_padded_harmlessly_or_is_refused(family):
    name, buckets = f"tiny-{family}-fp32", {"total_sequence_length": [CAPACITY]}
    if family in UNPADDABLE:
        with pytest.raises(epkit.InvalidOption, match="has no place for each token"):
            open_model(name, "cpu", sequence_length=[1, 8], **buckets)
    else:
        buckets["sequence_length"] = [1, 8]
    expected = greedy(open_model(name, "cpu"), 24)[1]
    assert (
        relative_error([greedy(open_model(name, "cpu", **buckets), 24)[1]], [expected]) <= TOLERANCE
    )
