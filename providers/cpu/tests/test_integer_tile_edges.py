"""The products of bytes and of low-bit weights, on both sides of every tile's edges."""

from itertools import product

import numpy as np
import pytest
from quantized_testing import codes
from tile_testing import (
    HEIGHTS,
    WIDTHS,
    around,
    channels_last,
    dense,
    depthwise,
    sweep,
    whole,
    window_attributes,
)


@pytest.mark.parametrize(("a_type", "b_type"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_gemm_of_fed_matrices(a_type, b_type):
    sizes = [
        *product(HEIGHTS, WIDTHS, [9]),
        *product([1, 7], [33], WIDTHS + around(256, 512, 1024)),
    ]
    sweep(
        ["y = MatMulInteger (a, b, a_zero, b_zero)"],
        (
            {
                "a": codes(m, k, dtype=a_type),
                "b": codes(k, n, dtype=b_type, seed=1),
                "b_zero": codes(n, dtype=b_type, seed=2),
            }
            for m, n, k in sizes
        ),
        lambda a, b, b_zero: (a - 77.0) @ (b.astype(float) - b_zero),
        kernel="IntegerMatMul",
        a_zero=a_type(77),
    )


# Narrow weights are multiplied as bytes on AVX2, and the few large ones there take extra steps.
@pytest.mark.parametrize(("spread", "zero"), [(None, 0), (None, -5), (8, 3), (20, 0)])
@pytest.mark.parametrize(
    ("depth", "columns"),
    [(1, 1), (7, 9), (8, 16), (12, 15), (21, 17), (64, 33), (511, 31), (520, 65), (1025, 32)],
)
def test_integer_gemm_of_packed_weights(depth, columns, spread, zero):
    w = codes(depth, columns, dtype=np.int8, spread=spread)
    sweep(
        ['y = MatMulInteger (x, w, "", zero)'],
        ({"x": codes(m, depth)} for m in HEIGHTS + around(132)),
        lambda x: x @ (w - float(zero)),
        kernel="IntegerMatMul",
        w=w,
        zero=np.int8(zero),
    )


@pytest.mark.parametrize(("weight", "zero"), [(127, 0), (-128, 0), (127, -128), (-128, 127)])
def test_the_largest_integer_products_do_not_saturate(weight, zero):
    w = np.full((1027, 33), weight, np.int8)
    sweep(
        ['y = MatMulInteger (x, w, "", zero)'],
        ({"x": np.full((m, 1027), 255, np.uint8)} for m in (1, 7)),
        lambda x: x @ (w - float(zero)),
        kernel="IntegerMatMul",
        w=w,
        zero=np.int8(zero),
    )


def sweep_integer_convolution(images, w, *, x_zero, w_zero, group=1, stride=1, pad=1):
    convolve = dense if group == 1 else depthwise
    weights = (w.T.astype(float) - w_zero).T
    attributes = f"group = {group}, {window_attributes(stride, pad)}"
    sweep(
        channels_last(f"u = ConvInteger <{attributes}> (t, w, x_zero, w_zero)"),
        ({"x": x} for x in images),
        lambda x: convolve(x - float(x_zero), weights, stride=stride, pad=pad),
        kernel="IntegerConv",
        w=w,
        x_zero=x_zero,
        w_zero=w_zero,
    )


@pytest.mark.parametrize(("spread", "zero"), [(None, 0), (None, 9), (12, -2)])
@pytest.mark.parametrize(
    ("group", "inputs", "outputs"),
    [(1, 1, 15), (1, 7, 33), (1, 32, 17), (1, 257, 16), (15, 1, 15), (85, 1, 85)],
)
def test_integer_convolution(group, inputs, outputs, spread, zero):
    """After a Relu most inputs are small, which has a form of its own on AVX2."""
    w = codes(outputs, inputs, 3, 3, dtype=np.int8, spread=spread)
    images = [codes(1, 2, width, group * inputs) for width in range(1, 8)]
    images += [np.where(image < 254, image % 16, image) for image in images]
    sweep_integer_convolution(images, w, group=group, x_zero=np.uint8(0), w_zero=np.int8(zero))


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize(("inputs", "spread"), [(8, None), (24, 12), (260, 12), (264, 12)])
def test_integer_convolution_reads_an_unpadded_input_in_place(inputs, spread, side, stride):
    w = codes(19, inputs, side, side, dtype=np.int8, spread=spread)
    images = [codes(2, 5, width, inputs) for width in range(2, 6)]
    zeros = {"x_zero": np.uint8(7), "w_zero": np.int8(1)}
    sweep_integer_convolution(images, w, stride=stride, pad=0, **zeros)


@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 1), (3, 2), (5, 1)])
@pytest.mark.parametrize("channels", [*around(16, 32, 64), 144])
def test_integer_depthwise_convolution(channels, side, stride):
    images = [codes(2, 5, width, channels, dtype=np.int8) for width in (5, 23)]
    zeros = {"x_zero": np.int8(-9), "w_zero": codes(channels, seed=1)}
    w = codes(channels, 1, side, side)
    sweep_integer_convolution(images, w, group=channels, stride=stride, pad=side // 2, **zeros)


# All of these take Winograd's method on AVX2. With VNNI, those that nearly fill their tiles do.
@pytest.mark.parametrize(("dtype", "pad"), [(np.uint8, 1), (np.int8, 0), (np.uint8, 3)])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(16, 64), (28, 63), (36, 32), (64, 25), (68, 96), (132, 160)]
)
def test_integer_winograd(inputs, outputs, dtype, pad):
    sides = [(1, 12, 12), (1, 15, 23), (3, 14, 19), (1, 29, 28), (1, 4, 162)]
    images = [
        codes(batch, height + 2 - 2 * pad, width + 2 - 2 * pad, inputs, dtype=dtype)
        for batch, height, width in sides
        if height + 2 > 2 * pad
    ]
    w = codes(outputs, inputs, 3, 3, dtype=dtype)
    zeros = {"x_zero": codes(dtype=dtype, seed=2), "w_zero": codes(outputs, dtype=dtype, seed=3)}
    sweep_integer_convolution(images, w, pad=pad, **zeros)


# 255 * 255 * 9 * 56 is just below the largest sum that the method can give, and 60 is above it.
@pytest.mark.parametrize("inputs", [56, 60])
@pytest.mark.parametrize("x_zero", [0, 255])
@pytest.mark.parametrize(("weight", "w_zero"), [(127, -128), (-128, 127)])
def test_integer_winograd_is_exact_at_the_extremes(weight, w_zero, x_zero, inputs):
    """Stripes and checks make the points of a tile as large as they can be."""
    patterns = [[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1], [1, 0, 1, 0]]
    lines = [np.tile(pattern, 4) for pattern in patterns]
    planes = [255 * (down[:, None] == across) for down, across in product(lines, lines)]
    images = [np.uint8(planes)[..., None].repeat(inputs, -1)]
    w = np.full((32, inputs, 3, 3), weight, np.int8)
    sweep_integer_convolution(images, w, x_zero=np.uint8(x_zero), w_zero=np.int8(w_zero))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("columns", [1, 7, 17, 33, 64, 97, 128])
def test_integer_gemm_with_a_sum_of_bytes(columns, dtype):
    """The scales are powers of two, so every step is exact, and there are many ties."""
    w = codes(8, columns, dtype=np.int8, spread=3)
    zero = codes(dtype=dtype, spread=10)
    limits = np.iinfo(dtype)

    def rounded(real):
        return (np.rint(real) + zero).clip(limits.min, limits.max)

    def oracle(x, r):
        steps = rounded((x - float(zero)) @ w / 8) - zero
        return rounded(np.maximum(8 * steps + 2 * (r - float(zero)), 0) / 4)

    sweep(
        [
            "p = QLinearMatMul (x, one, zero, w, one, w_zero, eight, zero)",
            "a = DequantizeLinear (p, eight, zero)",
            "b = DequantizeLinear (r, two, zero)",
            "c = Add (a, b)",
            "d = Relu (c)",
            "y = QuantizeLinear (d, four, zero)",
        ],
        (
            {"x": codes(m, 8, dtype=dtype), "r": codes(rows, columns, dtype=dtype, seed=1)}
            for m, rows in [(1, 1), (7, 7), (37, 37), (140, 140), (5, 1), (1, 5)]
        ),
        oracle,
        kernel="IntegerMatMul",
        w=w,
        w_zero=np.int8(0),
        zero=zero,
        **dict(zip(["one", "two", "four", "eight"], np.float32([1, 2, 4, 8]), strict=True)),
    )


@pytest.mark.parametrize(("bits", "accuracy"), [(2, 0), (4, 0), (8, 0), (4, 4), (8, 4)])
@pytest.mark.parametrize(
    ("depth", "block", "columns"),
    [(16, 16, 1), (31, 32, 15), (33, 32, 17), (64, 64, 32), (255, 128, 63), (257, 32, 129)],
)
def test_low_bit_matmul(depth, block, columns, bits, accuracy):
    blocks = -(-depth // block)
    packed = codes(columns, blocks, block * bits // 8)
    scale = 2 ** (whole(columns, blocks) // 4)
    fields = packed[..., None] >> np.arange(0, 8, bits) & (2**bits - 1)
    w = (fields.reshape(columns, blocks, block) - 2 ** (bits - 1)) * scale[..., None]
    inputs = [whole(m, depth, seed=1).copy() for m in (*HEIGHTS, 72, 73, 193)]
    for x in inputs:
        x[:, ::block] = 127  # Rounding a block to int8 then loses nothing.
    sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
    sweep(
        [f"y = com.microsoft.MatMulNBits <{sizes}, accuracy_level = {accuracy}> (x, w, scale)"],
        ({"x": x} for x in inputs),
        lambda x: x @ w.reshape(columns, -1)[:, :depth].T,
        kernel="LowBitMatMul",
        w=packed,
        scale=scale,
    )
