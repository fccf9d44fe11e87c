"""The check on models with quantized activations passes a right runtime, and fails a wrong one."""

from fnmatch import fnmatch

import numpy as np
import onnx
import pytest

from benchmarks import lockstep
from benchmarks.agreement import TOLERANCE, Disagreement, expected_of_quantized, relative_error
from benchmarks.catalog import MODELS
from benchmarks.rewrites import REWRITES
from benchmarks.runtimes import epkit_session, open_epkit

FEEDS = MODELS["mlp"].feeds(200)


@pytest.fixture(params=["dynamic", "qdq", "qoperator"])
def quantized(request, tmp_path, monkeypatch):
    """Its weights have the full range, so onnxruntime's quick products saturate without VNNI."""
    monkeypatch.setenv("EPKIT_MODELS", str(tmp_path))
    path = tmp_path / "quantized.onnx"
    REWRITES[request.param](MODELS["mlp"], path)
    return path


def test_a_right_runtime_agrees(quantized):
    outputs = open_epkit(quantized, FEEDS, 0)()
    assert relative_error(outputs, expected_of_quantized(quantized, FEEDS)) <= TOLERANCE


def test_weights_that_are_a_thousandth_too_large_are_found(quantized, monkeypatch):
    def open_faulty(source, *settings):
        model = onnx.load_from_string(source)
        (scale,) = (each for each in model.graph.initializer if fnmatch(each.name, "w1*_scale"))
        larger = np.asarray(onnx.numpy_helper.to_array(scale) * np.float32(1.001))
        scale.CopyFrom(onnx.numpy_helper.from_array(larger, scale.name))
        return epkit_session(model.SerializeToString(), *settings)

    monkeypatch.setattr(lockstep, "epkit_session", open_faulty)
    with pytest.raises(Disagreement, match=r"hidden|linear"):
        expected_of_quantized(quantized, FEEDS)
