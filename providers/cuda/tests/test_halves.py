"""Where float16 and bfloat16 are rounded, and where they keep the digits and range of float32."""

import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_onnxruntime, text_model
from cuda_testing import run_cuda
from ml_dtypes import bfloat16

import epkit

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


def test_bfloat16_is_rounded_to_the_nearest_and_ties_to_even():
    step = 2.0**-7
    x = np.float32(
        [1 + step / 2, 1 + 3 * step / 2, 1 + 0.51 * step, 3.4e38, -1e-40, np.nan, -np.inf]
    )
    (narrowed,), _ = run_cuda(*node_model("Cast", x, to=16))
    assert_same(narrowed, x.astype(bfloat16), 0)
    (restored,), _ = run_cuda(*node_model("Cast", narrowed, to=1))
    assert_same(restored, narrowed.astype(np.float32), 0)


def test_bfloat16_passes_through_dlpack():
    array = normal(2, 3, dtype=bfloat16)
    original = epkit.OrtValue.ortvalue_from_numpy(array, "cuda")

    class Foreign:
        __dlpack__, __dlpack_device__ = original.__dlpack__, original.__dlpack_device__

    assert_same(epkit.OrtValue.from_dlpack(Foreign()).numpy(), array, 0)


def test_bfloat16_is_rounded_before_it_is_compared_but_not_within_a_chain():
    signature = "g (bfloat16[1] x, bfloat16[1] tiny) => (bool[1] same, bfloat16[1] rest)"
    nodes = "s = Add(x, tiny) same = Equal(s, x) t = Add(tiny, x) rest = Sub(t, x)"
    feeds = {"x": np.array([2.0**100], bfloat16), "tiny": np.array([2.0**90], bfloat16)}
    outputs, _ = run_cuda(text_model(f"{signature} {{ {nodes} }}"), feeds)
    assert_same(outputs, [np.array([True]), feeds["tiny"]], 0)
