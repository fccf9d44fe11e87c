import gc
import logging

import numpy as np
import onnx
import pytest

import epkit
from epkit_toychip import _driver

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 17]>
    g (float[n,2] x) => (float[n,2] y)
    <float[2,2] w = {1, -2, 3, 4}, float root2 = {1.4142135}, float one = {1}, float half = {0.5}> {
      h = MatMul (x, w)
      a = Div (h, root2)  b = Erf (a)  c = Add (b, one)  d = Mul (h, c)  e = Mul (d, half)
      f = Add (e, h)
      y = Softmax (f)
    }""")
X = np.float32([[0.5, -0.25], [0, 0.125], [-1, 0.5]])


@pytest.mark.epkit_provider("toychip", operators=["Add", "Gelu", "Relu"])
def test_operators(conformance):
    conformance()


@pytest.mark.epkit_provider("toychip", names=["contract_*", "model_*"])
def test_contract_and_models(conformance):
    conformance()


def test_one_model_runs_on_three_providers_from_three_distributions():
    providers = ["toychip", "numpy", "cpu"]
    assert len({epkit.provider_status(name).distribution for name in providers}) == 3
    oracle = epkit.InferenceSession(MODEL, providers=["reference"], strict=True)
    with oracle, epkit.InferenceSession(MODEL, providers=providers, strict=True) as session:
        assert session.placement.counts == {"numpy": 1, "toychip": 6, "cpu": 1}
        assert len(session.placement.copies) == 2
        for x in (X, X[:1]):
            expected = oracle.run(None, {"x": x})
            np.testing.assert_allclose(session.run(None, {"x": x}), expected, rtol=1e-5)
            assert set(session.last_run.providers) == set(providers)


def test_the_fused_kernel_and_the_drivers_log_show_in_a_live_session(caplog):
    with epkit.InferenceSession(MODEL, providers=["toychip", "cpu"], strict=True) as session:
        session.run(None, {"x": X})
        assert _driver.log_callback is None
        with caplog.at_level(logging.DEBUG, "epkit.provider.toychip"), session.profile() as profile:
            session.run(None, {"x": X})
        assert _driver.log_callback is None
    kernels = [event["args"] for event in profile.events if event.get("cat") == "Node"]
    fused = [kernel for kernel in kernels if kernel["kernel"] == "Gelu"]
    assert [len(kernel["nodes"]) for kernel in fused] == [5]
    assert "allocating 6 floats" in caplog.messages


def test_device_memory_comes_back():
    gc.collect()
    before = _driver.floats_in_use()
    value = epkit.OrtValue.ortvalue_from_numpy(X, "toychip")
    assert _driver.floats_in_use() == before + X.size
    np.testing.assert_array_equal(value.numpy(), X)
    del value
    assert _driver.floats_in_use() == before
