"""Models and sessions for the tests of the QNN provider."""

import re
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import pytest

import epkit

SIMULATOR = ("qnn", {"emulate": True})


def signature(name, array):
    element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    return f"{element.lower()}{list(array.shape) or ''} {name}"


def model_of(body, feeds, constants=None, outputs="y", opset=21):
    """Outputs get their types by inference."""
    inputs = ", ".join(signature(name, array) for name, array in feeds.items())
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} graph ({inputs}) => ({outputs}) {{ {body} }}")
    for name, contents in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(contents), name))
    return model


def on_qnn(model, provider=SIMULATOR):
    """A session that has nowhere else to go."""
    return epkit.InferenceSession(model, providers=[provider], strict=True)


def on_cpu(model, feeds):
    with epkit.InferenceSession(model, providers=["cpu"]) as session:
        return session.run(None, feeds)


def assert_agrees(model, feeds, tolerance=0.01, provider=SIMULATOR):
    """Floats are compared in proportion to the largest, and all else exactly."""
    with on_qnn(model, provider) as session:
        results = session.run(None, feeds)
    for result, expected in zip(results, on_cpu(model, feeds), strict=True):
        allowed = tolerance * np.abs(expected).max() if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, expected, rtol=0, atol=allowed, strict=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def cosine(left, right):
    left, right = left.ravel().astype(np.float64), right.ravel().astype(np.float64)
    return left @ right / np.linalg.norm(left) / np.linalg.norm(right)


def operations_of(model):
    """The types of the operations that QNN is given for a model with static shapes."""
    from epkit_qnn._session import Session

    options = epkit.SessionOptions(enable_compile_cache=False)
    with mock.patch.object(Session, "compile", autospec=True, side_effect=Session.compile) as spy:
        epkit.InferenceSession(model, options, providers=[SIMULATOR], strict=True).close()
    (call,) = spy.call_args_list
    return [operation.type for operation in call.args[2].values()]


def refusal_of(model, feeds, reason):
    """Whether the CPU provider ran the model, because QNN refused it for a matching reason."""
    with pytest.warns(epkit.FallbackWarning):
        session = epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"])
    with session:
        session.run(None, feeds)
        assert session.last_run.providers == ("cpu",)
        return any(re.search(reason, refusal.reason) for refusal in session.placement.refusals)
