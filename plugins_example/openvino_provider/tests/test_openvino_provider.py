import importlib.metadata
from pathlib import Path

import numpy as np
import onnx
import pytest

import epkit
import epkit_openvino

OPERATORS = sorted(epkit_openvino.FLOAT_OPERATORS | epkit_openvino.MOVING_OPERATORS)


@pytest.mark.epkit_provider("openvino", operators=OPERATORS, suites=["node", "shapes"])
def test_operators(conformance):
    conformance()


@pytest.mark.epkit_provider("openvino", names=["contract_*", "model_*"])
def test_contract_and_models(conformance):
    conformance()


@pytest.mark.epkit_provider("openvino", suites=["fusion"], names=["keepdims", "adds_axis", "plain"])
def test_fusions_and_the_near_misses_that_openvino_gets_wrong(conformance):
    conformance()


def test_a_feed_that_openvino_would_truncate_is_an_error():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17]>
        g (int64[n] x) => (int64[m] y) { y = Concat <axis = 0> (x, x) }""")
    with epkit.InferenceSession(model, providers=["openvino"], strict=True) as session:
        assert session.run(None, {"x": np.int64([7])})[0].tolist() == [7, 7]
        with pytest.raises(epkit.InvalidInput, match="32 bits"):
            session.run(None, {"x": np.int64([1 << 40])})


def test_it_stays_short_and_brings_no_telemetry():
    assert len(Path(epkit_openvino.__file__).read_text().splitlines()) <= 150
    assert not list(importlib.metadata.distributions(name="openvino-telemetry"))
