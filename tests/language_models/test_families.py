"""Tiny random models from onnxruntime-genai's builder give onnxruntime's logits, step by step."""

import shutil
import statistics

import numpy as np
import onnx
import pytest

from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.llm.decoders import OnnxModel
from benchmarks.llm.models import FAMILIES, prepare

STEPS = 40
CAPACITY = 64
# The sliding windows hold 16 tokens. For each case: the batch size, and the prompt's chunks.
PROMPTS = {"batch of short prompts": (2, [7]), "chunks over the window": (1, [3, 21])}

pytestmark = [
    pytest.mark.parametrize("family", FAMILIES),
    pytest.mark.parametrize("capacity", [CAPACITY, None], ids=["shared", "growing"]),
    pytest.mark.parametrize(("batch", "chunks"), PROMPTS.values(), ids=PROMPTS),
]


def errors_by_step(folder, capacity, batch, chunks):
    ours, theirs = (
        OnnxModel.open(runtime, folder, threads=2).decoder(batch, capacity)
        for runtime in ("epkit", "onnxruntime")
    )
    random = np.random.default_rng(0)
    errors = []
    for count in [*chunks, *[1] * STEPS]:
        tokens = random.integers(3, 512, (batch, count))
        expected = theirs.feed(tokens)
        assert expected.std() > 0.1
        errors.append(relative_error([ours.feed(tokens)], [expected]))
    return errors


def test_float32(family, capacity, batch, chunks):
    errors = errors_by_step(prepare(f"tiny-{family}-fp32"), capacity, batch, chunks)
    assert max(errors) <= TOLERANCE, errors


def test_no_rule_is_broken_in_a_checked_session(family, capacity, batch, chunks, monkeypatch):
    monkeypatch.setenv("EPKIT_CHECK_PROVIDERS", "1")
    test_float32(family, capacity, batch, chunks)


def test_4_bits_as_built(family, capacity, batch, chunks):
    """Inputs are rounded to int8, and a tie that goes the other way can even change the expert."""
    errors = errors_by_step(prepare(f"tiny-{family}-int4"), capacity, batch, chunks)
    assert statistics.median(errors) <= 0.03, errors
    assert max(errors) <= 0.5, errors


def test_4_bits_with_float_inputs(family, capacity, batch, chunks, tmp_path):
    """Without that rounding, every step must be as close as in float32."""
    built = prepare(f"tiny-{family}-int4")
    model = onnx.load(built / "model.onnx")
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    levels = [attribute for attribute in attributes if attribute.name == "accuracy_level"]
    assert levels
    for level in levels:
        level.i = 1
    onnx.save(model, tmp_path / "model.onnx")
    shutil.copy(built / "genai_config.json", tmp_path)
    errors = errors_by_step(tmp_path, capacity, batch, chunks)
    assert max(errors) <= TOLERANCE, errors
