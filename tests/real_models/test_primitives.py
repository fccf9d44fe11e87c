"""Real models run whole on the example provider, which has only the 25 primitives."""

import shutil

import numpy as np
import onnx
import pytest

import epkit
from benchmarks import feeds as generators
from benchmarks.agreement import TOLERANCE, expected_of_quantized, relative_error
from benchmarks.catalog import MODELS
from benchmarks.llm import models as language_models
from benchmarks.llm.decoders import OnnxModel
from benchmarks.prepare import prepare
from benchmarks.runtimes import epkit_session, onnxruntime_session


def open_whole(path):
    session = epkit_session(path, provider="primitive")
    assert [partition.provider for partition in session.placement.partitions] == ["primitive"]
    return session


def test_minilm():
    path = prepare(MODELS["minilm"])
    oracle = onnxruntime_session(path)
    with open_whole(path) as session:
        for batch, length in [(1, 1), (3, 33), (1, 128)]:
            feeds = generators.sentences(batch, length)
            assert relative_error(session.run(None, feeds), oracle.run(None, feeds)) <= TOLERANCE


@pytest.mark.parametrize("name", ["vit", "resnet50", "resnet50-int8", "mobilenetv2"])
def test_image_model(name):
    path, feeds = prepare(MODELS[name]), MODELS[name].feeds(1)
    if MODELS[name].quantized_from:
        expected = expected_of_quantized(path, feeds, provider="primitive")
    else:
        expected = onnxruntime_session(path).run(None, feeds)
    with open_whole(path) as session:
        assert relative_error(session.run(None, feeds), expected) <= TOLERANCE


def with_float_products(built, folder):
    """As built, the model lets onnxruntime round the inputs of 4-bit products to int8."""
    shutil.copytree(built, folder)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.mark.parametrize("precision", language_models.PRECISIONS)
def test_smollm2_with_a_growing_and_a_shared_cache(precision, tmp_path):
    folder = language_models.prepare(f"smollm2-{precision}")
    exact = with_float_products(folder, tmp_path / "exact") if precision == "int4" else folder
    oracle = OnnxModel.open("onnxruntime", exact)
    with open_whole(folder / "model.onnx") as session:
        for capacity in (None, 32):
            ours = OnnxModel(folder, session, epkit.OrtValue).decoder(1, capacity)
            theirs = oracle.decoder(1, capacity)
            tokens = np.array([[504, 3575, 282, 4649, 314]])  # "The capital of France is"
            for _ in range(4):
                expected = theirs.feed(tokens)
                assert relative_error([ours.feed(tokens)], [expected]) <= TOLERANCE
                tokens = expected[:, -1:].argmax(axis=2)
