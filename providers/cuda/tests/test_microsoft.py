"""com.microsoft's operators, each as few launches as its work allows."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_cpu
from cuda_testing import FLOATS, check_node, cuda_session, run_cuda

import epkit
from libraries.toolkit.tests.decompositions import microsoft_cases
from libraries.toolkit.tests.decompositions.microsoft_cases import group_query, random_bytes
from libraries.toolkit.tests.decompositions.support import ints

pytestmark = pytest.mark.usefixtures("small_gpu")
floats = pytest.mark.parametrize("dtype", FLOATS)

DIRECT = (
    *("Attention", "EmbedLayerNormalization", "FusedMatMul", "GatherBlockQuantized"),
    *("MultiHeadAttention", "RotaryEmbedding", "TransposeMatMul"),
)


def check(op, *inputs, **arguments):
    return check_node(f"com.microsoft.{op}", *inputs, **arguments)


@pytest.mark.parametrize(
    "case", [each for each in microsoft_cases.CASES if str(each) in DIRECT], ids=str
)
def test_the_forms_that_the_toolkit_knows(case):
    model, feeds = case.model(static=False)
    outputs, kernels = run_cuda(model, feeds)
    assert_same(outputs, run_cpu(model, feeds), 2e-5)
    assert "softmax" not in kernels


@floats
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "length", "ids"), [(3, 7, [[4, 0, 11]]), (3, 3, [[4]]), (1, 6, [[9]]), (2, 5, None)]
)
def test_grouped_attention_with_norms_and_positions(tokens, length, ids, packed, dtype):
    more = (ids and np.array(ids), *[None] * 4, normal(16), normal(16, seed=1))
    options = {"pairs": 8, "packed": packed, "dtype": dtype, "k_norm_epsilon": 0.5}
    case = group_query(tokens, [length], length - tokens, more=more, **options)
    kernels = check_node(case.op, *case.inputs, oracle=run_cpu, **case.options)
    assert kernels["attention_scalar"] + kernels["attention_tensor"] == 1
    assert kernels["normalize"] == 2


@floats
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_a_rotary_embedding_is_one_launch(domain, interleaved, dtype):
    x, ids = normal(2, 3, 32, dtype=dtype), ints(0, 8, 2, 5, 5, 1).reshape(2, 3)
    tables = [function(normal(9, 8)).astype(dtype) for function in (np.cos, np.sin)]
    inputs = (x, ids, *tables) if domain else (x, *tables, ids)
    options = {"interleaved": interleaved, "num_heads": 2, "opset": 23}
    assert check_node(f"{domain}RotaryEmbedding", *inputs, **options) == {"elementwise": 1}


@floats
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 2, 3, 8)],
        [(2, 3, 48)],
        [(2, 3, 16), (2, 3, 2, 2, 8)],
        [(2, 3, 16), *[(2, 2, 3, 8)] * 2],
    ],
    ids=["interleaved", "side by side", "keys with values", "cached"],
)
def test_packed_attention(shapes, dtype):
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    options = {"num_heads": 2, "oracle": run_cpu}
    assert check("MultiHeadAttention", *inputs, **options).total() == 1
    check("MultiHeadAttention", *(*inputs, None, None)[:3], normal(48, dtype=dtype), **options)


@floats
@pytest.mark.parametrize("bounds", [[3, 1], [3, 2, 1, 0], [0, 9]])
def test_attention_with_a_mask_of_lengths(bounds, dtype):
    x, weights, bias = (normal(*shape, dtype=dtype) / 3 for shape in [(2, 3, 8), (8, 48), (48,)])
    options = {"num_heads": 2, "mask_filter_value": -30.0, "constant": [1, 2]}
    assert (
        check("Attention", x, weights, bias, np.int32(bounds), oracle=run_cpu, **options).total()
        == 3
    )


@floats
def test_embedding_and_norm(dtype):
    ids, mask = np.int32([[1, 4, 0], [2, 2, 3]]), np.int32([[1, 1, 0], [1, 0, 0]])
    weights = [normal(*shape, dtype=dtype) for shape in [(5, 8), (6, 8), (2, 8), (8,), (8,)]]
    kernels = check("EmbedLayerNormalization", ids, mask, *weights, mask, outputs=2, oracle=run_cpu)
    assert kernels == {"elementwise": 1, "normalize": 1, "reduce": 1}


@floats
def test_a_scaled_and_transposed_product_is_one_launch(dtype):
    a, b = normal(2, 9, 8, dtype=dtype), normal(2, 5, 8, dtype=dtype)
    assert check("FusedMatMul", a, b, transB=1, alpha=0.3) == {"gemm": 1}


@floats
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(
    ("codes", "bits"),
    [(np.uint8, 2), (np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)],
)
def test_rows_of_a_quantized_table_are_one_launch(codes, bits, zero_points, dtype):
    per_byte = 8 // bits if codes is np.uint8 else 1
    data = random_bytes(6, 40 // per_byte).astype(codes)
    zeros = random_bytes(6, -(-3 // per_byte), seed=1).astype(codes) if zero_points else None
    inputs = data, ints(5, -1, 0, 2).reshape(2, 2), normal(6, 3, dtype=dtype), zeros
    options = {"bits": bits, "block_size": 16, "constant": (0, 2, 3), "oracle": run_cpu}
    assert check("GatherBlockQuantized", *inputs, **options) == {"elementwise": 1}


# onnxruntime has the next operators only for GPUs, so the oracles are their standard forms.


def standard(op, *inputs, **arguments):
    return run_cpu(*node_model(op, *inputs, **arguments))[0]


def from_feeds(function):
    return lambda _, feeds: function(*feeds.values())


def first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def group_norm(x, scale, shift, activation):
    y = standard("GroupNormalization", x, scale, shift, num_groups=4, epsilon=0.01)
    return y / (1 + np.exp(-y)) if activation else y


@floats
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("shape", [(2, 3, 2, 8), (1, 70, 9, 120)])
def test_group_norm(either_order, shape, activation, dtype):
    def oracle(x, scale, shift):
        return [np.moveaxis(group_norm(first(x), scale, shift, activation), 1, -1)]

    # The mean of squares less the square of the mean would lose this variance.
    x = (normal(*shape) + (100 if dtype is np.float32 else 3)).astype(dtype)
    inputs = (x, normal(shape[3]), normal(shape[3], seed=1))
    options = {"groups": 4, "epsilon": 0.01, "activation": activation}
    tolerance = 2e-4 if dtype is np.float32 else None
    kernels = check("GroupNorm", *inputs, oracle=from_feeds(oracle), tolerance=tolerance, **options)
    assert kernels == {"strip_moments": 1, "group_moments": 1, "elementwise": 1}


def test_group_norm_with_channels_first():
    oracle = from_feeds(lambda *inputs: [group_norm(*inputs, activation=1)])
    options = {"groups": 4, "epsilon": 0.01, "activation": 1, "channels_last": 0}
    check("GroupNorm", normal(2, 8, 3, 5), normal(8), normal(8, seed=1), oracle=oracle, **options)


@pytest.mark.parametrize("skip", [(2, 3, 5, 8), (2, 1, 1, 8), (2, 8)])
def test_group_norm_of_a_sum(skip):
    def oracle(x, scale, shift, skipped, bias):
        total = x + bias + (skipped[:, None, None] if skipped.ndim == 2 else skipped)
        return [np.moveaxis(group_norm(first(total), scale, shift, 1), 1, -1), total]

    shapes = [(2, 3, 5, 8), (8,), (8,), skip, (8,)]
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    options = {"groups": 4, "epsilon": 0.01, "activation": 1, "outputs": 2}
    assert check("SkipGroupNorm", *inputs, oracle=from_feeds(oracle), **options).total() == 4


@floats
def test_gated_gelu_and_bias_add(dtype):
    def gated(x, bias):
        values, gates = np.split(x + bias, 2, axis=2)
        return [values * standard("Gelu", gates)]

    x, bias = normal(2, 3, 16, dtype=dtype), normal(16, dtype=dtype)
    assert check("BiasSplitGelu", x, bias, oracle=from_feeds(gated)).total() == 1
    added = from_feeds(lambda *terms: [sum(terms)])
    assert check("BiasAdd", x, bias, x[::-1].copy(), oracle=added).total() == 1


@floats
@pytest.mark.parametrize(
    ("filters", "window", "kernel"),
    [
        ((8, 3, 2, 16), {"pads": [1, 0, 1, 1], "strides": [2, 1]}, "convolution"),
        ((8, 1, 1, 16), {}, "gemm"),
        ((16, 3, 3, 1), {"group": 16, "auto_pad": "SAME_UPPER"}, "depthwise"),
    ],
)
def test_a_channels_last_convolution_copies_nothing(filters, window, kernel, dtype):
    weights, bias = normal(*filters, dtype=dtype) / 8, normal(filters[0], dtype=dtype)

    def oracle(x):
        wide = first(weights).astype(np.float32), bias.astype(np.float32)
        return [np.moveaxis(standard("Conv", first(x), *wide, **window), 1, -1)]

    inputs = (normal(2, 5, 4, 16, dtype=dtype), weights.astype(dtype), bias)
    kernels = check("NhwcConv", *inputs, constant=[1, 2], oracle=from_feeds(oracle), **window)
    assert kernels == {kernel: 1}


IDS, VECTOR, ANGLES = np.int32([[0, 1, 2]]), normal(8), normal(3, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "complaint"),
    [
        ("BiasSplitGelu", [normal(1, 2, 8), normal(6)], {}, "same even size"),
        (
            "GroupNorm",
            [normal(1, 2, 2, 8), VECTOR, VECTOR],
            {"groups": 3, "activation": 0},
            "3 groups",
        ),
        ("NhwcConv", [normal(1, 3, 3, 4), normal(2, 1, 1, 3)], {}, "do not fit"),
        ("MultiHeadAttention", [normal(1, 2, 2, 2, 8)], {"num_heads": 2}, "does not pack"),
        (
            "MultiHeadAttention",
            [normal(2, 3, 12), None, None, None, IDS[0]],
            {"num_heads": 2},
            "batch of 2",
        ),
        ("RotaryEmbedding", [normal(1, 3, 8), ints(1), ANGLES, ANGLES], {}, "out of range"),
        (
            "RotaryEmbedding",
            [normal(1, 3, 8), ints(0, 1)[None], ANGLES, ANGLES],
            {},
            "position ids",
        ),
        ("GatherBlockQuantized", [random_bytes(2, 8), IDS, normal(2, 1)], {}, "out of range"),
        ("GatherBlockQuantized", [random_bytes(3, 8), IDS, normal(2, 1)], {}, "do not fit"),
        (
            "EmbedLayerNormalization",
            [IDS, None, normal(3, 8), normal(2, 8), None, VECTOR, VECTOR],
            {},
            "only 2 positions",
        ),
    ],
)
def test_bad_input_is_named(op, inputs, attributes, complaint):
    model, feeds = node_model(f"com.microsoft.{op}", *inputs, **attributes)
    with cuda_session(model) as session, pytest.raises(epkit.InvalidInput, match=complaint):
        session.run(None, feeds)
