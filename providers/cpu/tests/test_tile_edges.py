"""Each hot loop over floats, on both sides of every instruction set's vectors, tiles and blocks."""

from itertools import product

import numpy as np
import pytest
from cpu_testing import normal
from quantized_testing import codes
from tile_testing import (
    HEIGHTS,
    LENGTHS,
    TO_CHANNELS_FIRST,
    WIDTHS,
    around,
    channels_last,
    dense,
    depthwise,
    sweep,
    whole,
    window_attributes,
    windows,
)

from epkit_cpu._native import pool_size


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_gemm_of_fed_matrices(transposed):
    sizes = [*product(HEIGHTS, WIDTHS, [5]), *product([1, 7], [17, 65], WIDTHS + around(384, 768))]
    cases = (
        {"a": whole(m, k), "b": whole(*((n, k) if transposed else (k, n)), seed=1)}
        for m, n, k in sizes
    )
    node = f"y = Gemm <transB = {transposed:d}> (a, b)"
    sweep([node], cases, lambda a, b: a @ (b.T if transposed else b), kernel="MatMul")


@pytest.mark.parametrize(
    ("columns", "depth"), [*product(WIDTHS, [7]), *product([65], around(2, 4, 384))]
)
def test_gemm_with_its_epilogue(columns, depth):
    w, bias = whole(depth, columns, seed=1), whole(columns, seed=2)
    sweep(
        ["p = MatMul (x, w)", "q = Add (p, bias)", "r = Add (q, z)", "y = Relu (r)"],
        ({"x": whole(m, depth), "z": whole(m, columns, seed=3)} for m in HEIGHTS + around(288)),
        lambda x, z: (x @ w + bias + z).clip(0),
        kernel="MatMul",
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize("finest", [1, 2**-8, 2**-12], ids=["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("depth", "columns"), [(40, 1663), (385, 321), (769, 130), (1100, 64)])
def test_one_row_reads_several_panels_at_once(depth, columns, finest):
    """`finest` decides in how few bits the weights are exact, and so how they are stored."""
    w = whole(depth, columns, seed=1) + np.float32(finest) * whole(depth, columns, seed=2)
    bias = whole(columns, seed=3)
    sweep(
        ["p = MatMul (x, w)", "b = Add (p, bias)", "r = Add (b, z)", "y = LeakyRelu (r)"],
        [{"x": whole(1, depth).clip(-1, 1), "z": whole(1, columns, seed=4)}],
        lambda x, z: np.maximum(r := x @ w + bias + z, np.float32(0.01) * r),
        kernel="MatMul",
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize(("side", "stride", "pad"), [(1, 1, 0), (2, 1, 1), (3, 2, 1)])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 65), (3, 16), (15, 7), (17, 33), (43, 64)])
def test_convolution(inputs, outputs, side, stride, pad):
    w, bias = whole(outputs, inputs, side, side, seed=1), whole(outputs, seed=2)
    sweep(
        channels_last(f"u = Conv <{window_attributes(stride, pad)}> (t, w, bias)"),
        ({"x": whole(1, height, width, inputs)} for height, width in product([1, 5], HEIGHTS)),
        lambda x: dense(x, w, stride=stride, pad=pad) + bias,
        kernel="Conv",
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "sides"),
    [
        *((size, size, range(1, 10, 2)) for size in (16, 17, 31)),
        (19, 65, [4, 6, 8, 21]),
        (257, 259, [1, 2, 3]),  # So many channels take tiles of 2 in place of 4.
    ],
)
def test_winograd(inputs, outputs, sides):
    w, bias = normal(outputs, inputs, 3, 3) / (3 * inputs**0.5), normal(outputs)
    convolve = f"c = Conv <{window_attributes(1, 1)}> (t, w, bias)"
    sweep(
        channels_last(convolve, f"s = {TO_CHANNELS_FIRST} (z)", "r = Add (c, s)", "u = Relu (r)"),
        (
            {"x": normal(1, height, width, inputs), "z": normal(1, height, width, outputs, seed=1)}
            for height, width in product(sides, sides)
        ),
        lambda x, z: (dense(x, w, pad=1) + bias + z).clip(0),
        kernel="Conv",
        tolerance=5e-5,
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel"),
    [(32, 32, (1, 3)), (33, 47, (1, 4)), (47, 33, (2, 5)), (65, 40, (3, 7)), (400, 65, (1, 8))],
)
def test_winograd_along_lines(inputs, outputs, kernel):
    w, bias = normal(outputs, inputs, *kernel) / (4 * inputs**0.5), normal(outputs)
    sweep(
        channels_last(f"c = Conv <{window_attributes(1, 1)}> (t, w, bias)", "u = Tanh (c)"),
        ({"x": normal(2, 3, width, inputs)} for width in (*range(20, 25), 131)),
        lambda x: np.tanh(dense(x, w, pad=1) + bias),
        kernel="Conv",
        tolerance=2e-5,
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (3, 5), (8, 8), (47, 17)])
def test_convolution_in_many_groups(inputs, outputs, stride):
    groups = 2 * min(pool_size(), 16) + 1  # With fewer, the threads share each group's product.
    w = whole(groups * outputs, inputs, 3, 3, seed=1)

    def expected(x):
        parts = zip(np.split(x, groups, 3), np.split(w, groups), strict=True)
        return np.concatenate([dense(*part, stride=stride, pad=1) for part in parts], 3)

    sweep(
        channels_last(f"u = Conv <group = {groups}, {window_attributes(stride, 1)}> (t, w)"),
        ({"x": whole(2, *image, groups * inputs)} for image in product([1, 4], HEIGHTS)),
        expected,
        kernel="Conv",
        w=w,
    )


@pytest.mark.parametrize("outputs", [1, 5, 700])
def test_transposed_convolution(outputs):
    w, bias = whole(2, outputs, 2, 5, seed=1), whole(outputs, seed=2)

    def expected(x):
        _, height, width, _ = x.shape
        y = np.zeros((1, 2 * height, 3 * width + 2, outputs))
        for row, column in np.ndindex(2, 5):
            y[:, row::2, column : column + 3 * width : 3] += x @ w[:, :, row, column]
        return y[:, :, 1:-2] + bias

    sweep(
        channels_last("u = ConvTranspose <strides = [2, 3], pads = [0, 1, 0, 2]> (t, w, bias)"),
        ({"x": whole(1, 2, width, 2)} for width in (1, 2, 3, *around(137, 683))),
        expected,
        kernel="ConvTranspose",
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (9, 1)])
@pytest.mark.parametrize("channels", [3, 4, 9, 16, 31, 32, 49, 64, 85])
def test_depthwise_convolution(channels, side, stride):
    w, bias = whole(channels, 1, side, side, seed=1), whole(channels, seed=2)
    attributes = f"group = {channels}, {window_attributes(stride, side // 2)}"
    sweep(
        channels_last(f"c = Conv <{attributes}> (t, w, bias)", "u = Relu (c)"),
        ({"x": whole(1, 3, width, channels)} for width in range(1, side + 8 * stride)),
        lambda x: (depthwise(x, w, stride=stride, pad=side // 2) + bias).clip(0),
        kernel="Conv",
        w=w,
        bias=bias,
    )


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("pads", [(0, 0), (0, 2), (2, 1), (3, 4)])
@pytest.mark.parametrize("height", [1, 2, 5, 17])
def test_depthwise_convolution_with_uneven_padding(height, pads, stride):
    w, window = whole(37, 1, height, 5, seed=1), f"strides = [{stride}, {stride}]"
    before, after = pads

    def expected(x):
        padded = np.pad(x, [(0, 0), (after, before), pads, (0, 0)])
        return depthwise(padded, w, stride=stride)

    sweep(
        channels_last(
            f"u = Conv <group = 37, {window}, pads = {[after, before, before, after]}> (t, w)"
        ),
        ({"x": whole(2, 18, width, 37)} for width in (5, 6, 11, 30)),
        expected,
        kernel="Conv",
        w=w,
    )


@pytest.mark.parametrize("channels", [7, 16, 33, 85])
def test_separable_block(channels):
    expand, project = whole(channels, 5, 1, 1, seed=1), whole(17, channels, 1, 1, seed=2)
    w = whole(channels, 1, 3, 3, seed=3)
    middle = f"d = Conv <group = {channels}, {window_attributes(1, 1)}> (e, w)"
    sweep(
        channels_last("e = Conv (t, expand)", middle, "u = Conv (d, project)"),
        ({"x": whole(1, *image, 5)} for image in product([1, 7, 13], [1, 6, 7, 25, 49])),
        lambda x: dense(depthwise(dense(x, expand), w, pad=1), project),
        kernel="SeparableBlock",
        expand=expand,
        w=w,
        project=project,
    )


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (5, 2)])
def test_separable_block_without_a_pointwise_stage(side, stride):
    """Only a wide tensor that is too large for the caches is made in bands."""
    expand, w = whole(85, 5, 1, 1, seed=1), whole(85, 1, side, side, seed=3)
    window = {"stride": stride, "pad": side // 2}
    last = f"u = Conv <group = 85, {window_attributes(**window)}> (r, w)"
    sweep(
        channels_last("e = Conv (t, expand)", "r = Relu (e)", last),
        ({"x": whole(*image, 5)} for image in [(1, 7, 7), (1, 99, 25), (3, 37, 49)]),
        lambda x: depthwise(dense(x, expand).clip(0), w, **window),
        kernel="SeparableBlock",
        expand=expand,
        w=w,
    )


@pytest.mark.parametrize(
    ("node", "kernel"),
    [("GlobalAveragePool (t)", "GlobalAveragePool"), ("ReduceMean (x, axes)", "ReduceMean")],
)
def test_means_of_images(node, kernel):
    sizes = [*product([17], WIDTHS + around(256)), *product(around(32, 256, 512), [19])]
    sweep(
        channels_last(f"u = {node}") if "(t)" in node else [f"y = {node}"],
        ({"x": whole(2, 1, *size)} for size in sizes),
        lambda x: x.mean((1, 2), np.float64, keepdims=True),
        kernel=kernel,
        axes=np.int64([1, 2]),
    )


def test_max_pool():
    sweep(
        channels_last(f"u = MaxPool <kernel_shape = [3, 3], {window_attributes(1, 1)}> (t)"),
        ({"x": normal(1, 2, width, channels) - 5} for width, channels in product([1, 9], WIDTHS)),
        lambda x: windows(x, (3, 3), pad=1, fill=-np.inf).max((4, 5)),
        kernel="MaxPool",
    )


@pytest.mark.parametrize("queries", [1, 3, 4, 7, 64, 145])
def test_attention(queries):
    """Fewer than four queries read the keys and values unpacked, and many go in panels."""
    sizes = [*product(WIDTHS, [5]), *product([6], WIDTHS), *product(around(96, 192, 384), [17])]
    sweep(
        [
            "t = Transpose <perm = [0, 1, 3, 2]> (k)",
            "s = MatMul (q, t)",
            "m = Add (s, mask)",
            "p = Softmax (m)",
            "y = MatMul (p, v)",
        ],
        (
            {
                "q": normal(1, 2, queries, size) / size**0.5,
                "k": normal(1, 2, keys, size, seed=1),
                "v": normal(1, 2, keys, size, seed=2),
                "mask": normal(1, 1, queries, keys, seed=3),
            }
            for keys, size in sizes
        ),
        lambda q, k, v, mask: softmax(q @ k.mT + mask) @ v,
        kernel="Attend",
        tolerance=1e-5,
    )


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


# A lane beyond the end holds zero. The shift keeps the values away from it, so that it shows.
@pytest.mark.parametrize(
    ("node", "kernel", "shift", "oracle"),
    [
        ("Tanh (x)", "Activate", 0, np.tanh),
        ("Log (x)", "Log", 9, np.log),
        ("Elu (x)", "ExponentialUnit", 0, lambda x: np.where(x > 0, x, np.expm1(x))),
        ("Softmax (x)", "Softmax", -200, softmax),
        ("LayerNormalization (x, one)", "LayerNormalization", 9, standardized),
        ("ReduceSum (x, last)", "ReduceSum", 9, lambda x: x.sum(-1, keepdims=True)),
        ("ReduceSum (x, first)", "ReduceSum", 9, lambda x: x.sum(0, keepdims=True)),
        ("ReduceL1 (x, last)", "ReduceL1", 0, lambda x: abs(x).sum(-1, keepdims=True)),
        ("ReduceSumSquare (x, last)", "ReduceSumSquare", 0, lambda x: (x * x).sum(-1)[:, None]),
        ("ReduceMax (x, last)", "ReduceMax", -9, lambda x: x.max(-1, keepdims=True)),
        ("ReduceMin (x, last)", "ReduceMin", 9, lambda x: x.min(-1, keepdims=True)),
        ("Cast <to = 10> (x)", "Cast", 0, lambda x: x),
    ],
)
def test_loops_along_a_row(node, kernel, shift, oracle):
    sweep(
        [f"y = {node}"],
        ({"x": normal(3, length) + shift} for length in LENGTHS),
        lambda x: oracle(x.astype(float)),
        kernel=kernel,
        tolerance=1e-5,
        one=np.float32([1]),
        first=np.int64([0]),
        last=np.int64([-1]),
    )


@pytest.mark.parametrize(
    ("op", "oracle"),
    [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Div", np.divide)],
)
def test_arithmetic(op, oracle):
    sizes = [pair for n in WIDTHS for pair in ((n, n), (n, 1), (1, n))]
    cases = ({"a": normal(left), "b": normal(right, seed=1)} for left, right in sizes)
    sweep([f"y = {op} (a, b)"], cases, lambda a, b: oracle(a, b), kernel=op)


def test_widening_of_float16():
    cases = ({"x": normal(length, dtype=np.float16)} for length in WIDTHS)
    sweep(["y = Cast <to = 1> (x)"], cases, lambda x: x, kernel="Cast")


def test_transpose():
    cases = ({"x": normal(*shape)} for shape in product(around(4, 16), WIDTHS))
    sweep(["y = Transpose (x)"], cases, lambda x: x.T, kernel="Transpose")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantizing_and_dequantizing(dtype):
    limits, constants = np.iinfo(dtype), {"scale": np.float32(1 / 64), "zero": dtype(100)}
    sweep(
        ["y = QuantizeLinear (x, scale, zero)"],
        ({"x": normal(length)} for length in LENGTHS),
        lambda x: (np.rint(64 * x) + 100).clip(limits.min, limits.max),
        kernel="QuantizeLinear",
        **constants,
    )
    sweep(
        ["y = DequantizeLinear (x, scale, zero)"],
        ({"x": codes(length, dtype=dtype)} for length in LENGTHS),
        lambda x: (x - 100.0) / 64,
        kernel="DequantizeLinear",
        **constants,
    )


def test_the_range_for_dynamic_quantizing_takes_in_the_last_element():
    sweep(
        ["q, y, zero = DynamicQuantizeLinear (x)"],
        ({"x": np.arange(1, n + 1, dtype=np.float32) * sign} for n in LENGTHS for sign in (1, -1)),
        lambda x: abs(x).max() / np.float32(255),
        kernel="DynamicQuantizeLinear",
    )
