"""Each hot loop, at sizes on both sides of every instruction set's vectors, tiles and blocks.

Operands are small whole numbers wherever that makes the answer exact, whatever the order of the
sums. Each fed array ends at a page that cannot be read, so a loop that overruns it crashes.
"""

import ctypes
import functools
import mmap
import sys
from itertools import product

import numpy as np
import onnx
import pytest
from cpu_testing import assert_same, cpu_session, graph_model, normal
from quantized_testing import codes

from epkit_cpu._native import pool_size


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


# Vectors have 4, 8 or 16 lanes. Tiles are up to 6 rows high and up to 4 vectors wide.
WIDTHS = around(2, 4, 8, 12, 16, 32, 48, 64, 128)
HEIGHTS = [*range(1, 9), 11, 12, 13]
# Sums take 4 vectors a turn, and go into a double every 64 vectors.
LENGTHS = [*range(1, 70), *around(128, 256, 512, 1024)]

FENCED_BYTES = 4 << 20
TO_CHANNELS_FIRST = "Transpose <perm = [0, 3, 1, 2]>"
TO_CHANNELS_LAST = "Transpose <perm = [0, 2, 3, 1]>"


@functools.cache
def fenced_memory(name):
    """Bytes for the input of this name, with a page behind them that may not be touched."""
    memory = np.frombuffer(mmap.mmap(-1, FENCED_BYTES + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + FENCED_BYTES)
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(fence, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(fence, size, 0) == 0
    return memory[:FENCED_BYTES]


def at_fence(name, array):
    placed = fenced_memory(name)[-array.nbytes :].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def sweep(nodes, cases, oracle, *, kernel, tolerance=0, **constants):
    """Run `nodes`, which must become the one `kernel`, on each of `cases`. `oracle` gives y."""
    cases = list(cases)
    model = graph_model([onnx.parser.parse_node(node) for node in nodes], cases[0], constants)
    with cpu_session(model) as session:
        with session.profile() as profile:
            session.run(None, cases[0])
        used = [event["args"]["kernel"] for event in profile.events if event.get("cat") == "Node"]
        assert used == [kernel]
        for feeds in cases:
            (y,) = session.run(None, {name: at_fence(name, x) for name, x in feeds.items()})
            expected = oracle(**feeds).astype(y.dtype)
            if not np.array_equal(y, expected):
                print("shapes:", {name: x.shape for name, x in (feeds | constants).items()})
                assert_same(y, expected, tolerance)


_WHOLE_NUMBERS = np.random.default_rng(0).integers(-4, 5, 1 << 20).astype(np.float32)


def whole(*shape, seed=0):
    return _WHOLE_NUMBERS[1009 * seed :][: np.prod(shape)].reshape(shape)


def windows(x, kernel, stride=1, pad=0, fill=0):
    """[batch, row, column, channel, kernel row, kernel column] of a channels-last image."""
    padded = np.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)], constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, kernel, axis=(1, 2))
    return view[:, ::stride, ::stride]


def dense(x, w, **window):
    return np.tensordot(windows(x, w.shape[2:], **window), w, ([3, 4, 5], [1, 2, 3]))


def depthwise(x, w, **window):
    return (windows(x, w.shape[2:], **window) * w[:, 0]).sum((4, 5))


def channels_last(*nodes):
    """`nodes` lead from t to u. Around them, the kernel reads the fed array itself."""
    return [f"t = {TO_CHANNELS_FIRST} (x)", *nodes, f"y = {TO_CHANNELS_LAST} (u)"]


def window_attributes(stride, pad):
    return f"strides = [{stride}, {stride}], pads = {[pad] * 4}"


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
