"""Small models over rows of numbers."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from benchmarks.feeds import TABLE_COLUMNS

_MLP = """
<ir_version: 10, opset_import: ["" : 17]>
mlp (float[batch, 64] x) => (float[batch, 1] y) {
  linear = Gemm <transB = 1> (x, w1, b1)
  hidden = Relu (linear)
  y = Gemm <transB = 1> (hidden, w2, b2)
}
"""


def forest(path: Path) -> None:
    """100 deep trees. With pure leaves the votes could tie, and rounding would pick the label."""
    import skl2onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    x, y = make_classification(2000, TABLE_COLUMNS, n_informative=10, random_state=0)
    x = (x / x.std(axis=0)).astype(np.float32)
    classifier = RandomForestClassifier(100, min_samples_leaf=3, random_state=0).fit(x, y)
    options = {"zipmap": False}
    initial_types = [("x", skl2onnx.common.data_types.FloatTensorType([None, TABLE_COLUMNS]))]
    onnx.save(skl2onnx.to_onnx(classifier, initial_types=initial_types, options=options), path)


def mlp(path: Path) -> None:
    model = onnx.parser.parse_model(_MLP)
    rng = np.random.default_rng(0)
    for name, shape in {"w1": (32, 64), "b1": (32,), "w2": (1, 32), "b2": (1,)}.items():
        weight = rng.standard_normal(shape, dtype=np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
