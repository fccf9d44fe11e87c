"""Stores what a user of the installed release could have stored, for later releases to open.

Run it once for each release, with that release's packages: `python record.py FOLDER`. Then copy the
release's `public_api.txt` into the folder. What it wrote must never be written again.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import onnx

import epkit

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
stored (float[N, 16, 6, 6] x) => (float[N, 4] y, float16[N, 4] halves) {
    features = Conv <pads = [1, 1, 1, 1]> (x, filters)
    active = Relu (features)
    pooled = GlobalAveragePool (active)
    flat = Flatten (pooled)
    weights = DequantizeLinear (codes, step)
    y = MatMul (flat, weights)
    narrow = Cast <to = 10> (y)
    halves = Softmax (narrow)
}
"""
# With scales that are powers of two, as a DPU needs.
DPU_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
stored (float[2, 16, 6, 6] x) => (float[2, 16, 4, 4] y)
<float step = {0.015625}, float output_step = {0.25}, int8 zero = {0}> {
    x_codes = QuantizeLinear (x, step, zero)
    image = DequantizeLinear (x_codes, step, zero)
    filters = DequantizeLinear (codes, step, zero)
    features = Conv (image, filters)
    y_codes = QuantizeLinear (features, output_step, zero)
    y = DequantizeLinear (y_codes, output_step, zero)
}
"""
KNOWN_FAILURES = """version = 1

[[failure]]
cases = ["test_abs", "test_neg*"]
outcome = "declined"
reason = "It has only Relu."
"""


def waves(*shape):
    """Values that, unlike random ones, no release of numpy will change."""
    return np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape).astype(np.float32)


FEEDS = {"x": waves(2, 16, 6, 6)}


def source_model():
    constants = {
        "filters": waves(16, 16, 3, 3) / 8,
        "codes": (100 * waves(16, 4)).astype(np.int8),
        "step": np.float32(0.01),
    }
    return _model_of(GRAPH, constants)


def dpu_model():
    return _model_of(DPU_GRAPH, {"codes": (100 * waves(16, 16, 3, 3)).astype(np.int8)})


def _model_of(graph, constants):
    model = onnx.parser.parse_model(graph)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def record(folder):
    folder.mkdir()
    for provider in ("cpu", "reference"):
        epkit.compile(source_model(), folder / f"{provider}.epkit", providers=[provider])
    qnn, vitisai = ([(name, {"emulate": True}), "cpu"] for name in ("qnn", "vitisai"))
    epkit.compile(source_model(), folder / "qnn.epkit", providers=qnn, shapes={"N": 2})
    epkit.compile(dpu_model(), folder / "vitisai.epkit", providers=vitisai)
    options = epkit.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with epkit.InferenceSession(source_model(), options, ["cpu"], strict=True) as session:
        (folder / "session.pickle").write_bytes(pickle.dumps(session))
        with session.profile(folder / "trace.json"):
            for _ in range(3):
                session.run(None, FEEDS)
    (folder / "known_failures.toml").write_text(KNOWN_FAILURES)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
