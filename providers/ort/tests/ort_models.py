"""Small models for the tests of the provider `ort`."""

import numpy as np
import onnx

DOMAINS = '"": 21, "com.microsoft": 1, "ai.onnx.contrib": 1'
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((64, 64), np.float32)
X = RANDOM.standard_normal((2, 64), np.float32)
Y = np.maximum(np.tanh(X @ WEIGHT), 0)


def parse(text, **constants):
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{DOMAINS}]> {text}")
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def layers(weight=WEIGHT):
    """Gives `Y` for `X`."""
    text = """g (float[n,64] x) => (float[n,64] y) {
        [product] p = MatMul(x, w)
        [squash] t = Tanh(p)
        [rectify] y = Relu(t)
    }"""
    return parse(text, w=weight)


def check_layers(session):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], Y, atol=1e-5)


def backends(session):
    return {node.name: node.runs_on for node in session.placement.nodes}
