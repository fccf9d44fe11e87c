"""The lowerings of other domains are imported only when needed, and are then always found."""

import subprocess
import sys

import onnx
import pytest
from cpu_testing import text_model

PROGRAM = """
import sys, epkit, numpy as np
session = epkit.InferenceSession(sys.argv[1], providers=["cpu"], strict=True)
[y] = session.run(None, {"x": np.float32([[3, -3]])})
print(y.round(2).tolist())
modules = [name.split(".") for name in sys.modules if name.startswith("epkit_cpu._lowering.")]
print(list(dict.fromkeys(parts[2] for parts in modules if len(parts) > 3)))
"""


@pytest.mark.parametrize(
    ("body", "result", "imported"),
    [
        ("y = Relu(x)", [[3.0, 0.0]], []),
        ("y = ai.onnx.ml.Binarizer(x)", [[1.0, 0.0]], ["ml"]),
        ("y = com.microsoft.QuickGelu <alpha = 0.0> (x)", [[1.5, -1.5]], ["ml", "microsoft"]),
        # onnxruntime defines this one in the standard domain.
        (
            "s = Constant <value = float[2] {1, 2}> () y = SimplifiedLayerNormalization(x, s)",
            [[1.0, -2.0]],
            ["ml", "microsoft"],
        ),
    ],
)
def test_a_model_imports_no_subpackage_after_the_one_it_needs(tmp_path, body, result, imported):
    path = tmp_path / "model.onnx"
    onnx.save(text_model(f"test (float[1, 2] x) => (float[1, 2] y) {{ {body} }}"), path)
    command = [sys.executable, "-c", PROGRAM, path]
    printed = subprocess.run(command, text=True, capture_output=True, check=True).stdout
    assert printed.splitlines() == [str(result), str(imported)]
