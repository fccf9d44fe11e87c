"""A session needs only epkit-core, epkit-graph and the reference provider."""

import subprocess
import sys

ABSENT = (
    *("epkit_toolkit", "epkit_diagnostics", "epkit_onnxruntime", "epkit_tools", "onnxruntime"),
    *("epkit_cpu", "epkit_cuda", "epkit_qnn", "epkit_vitisai"),
)

# The model has a node for each helper that the reference provider gets from the graph library.
RUN_ON_REFERENCE = """
import epkit, numpy as np, onnx.parser
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 19]>
g (float16[1, 1, n] x) => (float16[1, 1, m] y) <float[3] scales = {1, 1, 2}> {
    pooled = MaxPool <kernel_shape = [2], strides = [2]> (x)
    doubled = Resize (pooled, "", scales)
    joined = Concat <axis = 2> (doubled, pooled)
    y = Neg (joined)
}''')
with epkit.InferenceSession(model, providers=["reference"], strict=True) as session:
    (y,) = session.run(None, {"x": np.float16([[[1, 2, 4, 3]]])})
    assert session.last_run.providers == ("reference",)
assert y.ravel().tolist() == [-2, -2, -4, -4, -2, -4]
"""


def test_a_session_runs_when_nothing_else_can_be_imported():
    block = f"import sys; sys.modules.update(dict.fromkeys({ABSENT!r}))"
    command = [sys.executable, "-c", block + RUN_ON_REFERENCE]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
