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
    model = onnx.parser.parse_model(GRAPH)
    constants = {
        "filters": waves(16, 16, 3, 3) / 8,
        "codes": (100 * waves(16, 4)).astype(np.int8),
        "step": np.float32(0.01),
    }
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def record(folder):
    folder.mkdir()
    for provider in ("cpu", "reference"):
        epkit.compile(source_model(), folder / f"{provider}.epkit", providers=[provider])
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
