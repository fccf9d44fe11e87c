"""Matrix products and convolutions, at the edges of their tiles."""

import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, normal, run_cpu, run_onnxruntime, text_model
from cuda_testing import FLOATS, TOLERANCES, check_node, low_bit_weights, run_cuda, widened
from onnx.helper import make_node

pytestmark = pytest.mark.usefixtures("small_gpu")
floats = pytest.mark.parametrize("dtype", FLOATS)


def weights(*shape, dtype, fan_in):
    return (normal(*shape, seed=1) / np.sqrt(fan_in)).astype(dtype)


@floats
@pytest.mark.parametrize(
    ("left", "right", "kernel"),
    [
        ((1, 300), (300, 5), "gemv"),
        ((2, 3, 33), (33, 17), "gemv"),
        ((3, 2, 8), (3, 8, 9), "gemv"),
        ((7,), (2, 7, 3), "gemv"),
        ((9, 1), (1, 1), "gemm"),
        ((65, 67), (67, 63), "gemm"),
        ((130, 104), (104, 136), "gemm"),
        ((129, 9), (9, 131), "gemm"),
        ((2, 1, 10, 8), (3, 8, 12), "gemm"),
    ],
)
def test_matmul(left, right, kernel, dtype):
    a, b = normal(*left, dtype=dtype), weights(*right, dtype=dtype, fan_in=left[-1])
    assert check_node("MatMul", a, b, constant=[1] if len(right) == 2 else [])[kernel] == 1


@floats
def test_tiles_leave_in_either_order_of_warps(either_order, dtype):
    a, b = normal(70, 40, dtype=dtype), weights(40, 24, dtype=dtype, fan_in=40)
    check_node("Gemm", a, b, normal(24, dtype=dtype), alpha=0.5)


@pytest.mark.parametrize("size", [20, 130])
@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_tf32_is_opt_in(op, size):
    inputs = (normal(size, 32), weights(32, size, dtype=np.float32, fan_in=32))
    if op == "Conv":
        inputs = (normal(1, 16, size + 1), weights(size, 16, 2, dtype=np.float32, fan_in=32))
    check_node(op, *inputs)
    check_node(op, *inputs, options={"use_tf32": True}, tolerance=4e-3)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_node(op, *inputs, options={"use_tf32": True})


@floats
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("activation", ["Relu", "LeakyRelu", "Gelu", "HardSwish"])
def test_bias_residual_and_activation_are_one_launch(activation, rows, dtype):
    nodes = [
        make_node("MatMul", ["x", "w"], ["product"]),
        make_node("Add", ["b", "product"], ["biased"]),
        make_node("Add", ["biased", "r"], ["sum"]),
        make_node(activation, ["sum"], ["y"]),
    ]
    feeds = {"x": normal(rows, 16, dtype=dtype), "r": normal(rows, 24, dtype=dtype)}
    constants = {"w": weights(16, 24, dtype=dtype, fan_in=16), "b": normal(24, dtype=dtype)}
    (result,), kernels = run_cuda(graph_model(nodes, feeds, constants), feeds)
    feeds, constants = ({k: widened(v) for k, v in each.items()} for each in (feeds, constants))
    (expected,) = run_onnxruntime(graph_model(nodes, feeds, constants), feeds)
    assert_same(widened(result), expected, TOLERANCES[dtype])
    assert kernels.total() == 1


@pytest.mark.parametrize(
    "activation",
    ["a = HardSigmoid <alpha = 0.16666667> (p)  y = Mul (p, a)", "a = Mul (p, c)  y = Max (p, a)"],
    ids=["HardSwish", "LeakyRelu"],
)
def test_an_activation_that_is_spelt_out_joins_its_product(activation):
    signature = "g (float[2,16] x, float[16,24] w) => (float y) <float c = {0.1}>"
    model = text_model(f"{signature} {{ p = MatMul (x, w)  {activation} }}")
    feeds = {"x": normal(2, 16), "w": normal(16, 24)}
    results, kernels = run_cuda(model, feeds)
    assert_same(results, run_onnxruntime(model, feeds), TOLERANCES[np.float32])
    assert kernels == run_cuda(text_model(f"{signature} {{ y = MatMul (x, w) }}"), feeds)[1]


@floats
@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "block", "zero_points"), [(100, 32, False), (72, 16, True)])
def test_low_bit_weights_are_never_unpacked(depth, block, zero_points, bits, rows, dtype):
    options = {"bits": bits, "block": block, "dtype": dtype, "zero_points": zero_points}
    operands, attributes = low_bit_weights(depth, 6, **options)
    inputs = (
        normal(rows, depth, dtype=dtype),
        *[*operands, None, None][:4],
        normal(6, dtype=dtype),
    )
    oracle = run_cpu if bits == 2 else run_onnxruntime
    op = "com.microsoft.MatMulNBits"
    kernels = check_node(op, *inputs, constant=[1, 2, 3, 5], oracle=oracle, **attributes)
    padding = {"copy": 2} if depth % 8 else {}
    assert kernels == {"gemv_low_bit" if rows < 9 else "gemm_low_bit": 1, **padding}


@floats
@pytest.mark.parametrize(
    ("image", "filters", "attributes", "kernel"),
    [
        ((2, 16, 7, 6), (24, 16, 3, 3), {"pads": [1, 0, 2, 1]}, "convolution"),
        ((1, 40, 9, 9), (5, 40, 3, 2), {"strides": [2, 1], "dilations": [1, 3]}, "convolution"),
        ((1, 16, 12, 13), (136, 16, 2, 2), {}, "convolution"),
        ((2, 16, 20), (8, 16, 1), {"strides": [2]}, "convolution"),
        ((1, 16, 5, 5), (8, 16, 1, 1), {}, "gemm"),
        ((1, 3, 11, 9), (8, 3, 7, 7), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}, "gemm"),
        ((2, 6, 4, 5, 3), (4, 3, 2, 2, 2), {"group": 2, "pads": [0, 1, 0, 1, 0, 0]}, "gemm"),
        ((2, 8, 6, 5), (8, 1, 3, 3), {"group": 8, "pads": [1] * 4, "strides": [2, 1]}, "depthwise"),
        ((1, 3, 9), (3, 1, 4), {"group": 3, "dilations": [2]}, "depthwise"),
    ],
)
def test_convolution(image, filters, attributes, kernel, dtype):
    w = weights(*filters, dtype=dtype, fan_in=np.prod(filters[1:]))
    inputs = (normal(*image, dtype=dtype), w, normal(filters[0], dtype=dtype))
    assert check_node("Conv", *inputs, constant=[1, 2], **attributes)[kernel] == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 4, 1], "output_padding": [1, 0]},
        {"group": 2, "dilations": [2, 1]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ],
)
def test_transposed_convolution(attributes):
    check_node("ConvTranspose", normal(1, 4, 5, 4), normal(4, 3, 3, 2), constant=[1], **attributes)
