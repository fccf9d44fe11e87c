"""Where float16 keeps the digits and the range of float32, on the way to a result."""

import numpy as np
import pytest
from cpu_testing import assert_same, normal, run_onnxruntime, text_model
from cuda_testing import run_cuda

GRAPHS = {
    "layer_norm": """mean = ReduceMean<axes=[-1]>(x) d = Sub(x, mean) s = Mul(d, d)
        v = ReduceMean<axes=[-1]>(s) p = Add(v, one) r = Sqrt(p) y = Div(d, r)""",
    "length": "s = Mul(x, x) t = ReduceSum(s) r = Sqrt(t) y = Div(x, r)",
    "masked_row": "s = Sub(x, far) m = Sub(s, far) y = Softmax(m)",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_an_overflow_on_the_way_does_no_harm(name):
    constants = "<float one32 = {1}, float far32 = {65504}>"
    nodes = f"one = Cast<to=10>(one32) far = Cast<to=10>(far32) {GRAPHS[name]}"
    model = text_model(f"g (float16[2,8] x) => (float16[2,8] y) {constants} {{ {nodes} }}", 17)
    x = normal(2, 8, dtype=np.float16)
    x[0, 3] = 400
    assert_same(run_cuda(model, {"x": x})[0], run_onnxruntime(model, {"x": x}), 4e-3)
