"""The less common formats that onnxruntime's quantizers give weights."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_rewrite, examples, node_model, normal
from hypothesis import given, strategies as st
from microsoft_testing import assert_fails, check, run
from quantized_testing import codes, scales


def quantized_embedding(dtype=np.uint8, *, segments=True, mask=True):
    """The inputs of QEmbedLayerNormalization."""

    def five(make):
        return [make(index) if segments or index != 2 else None for index in range(5)]

    shapes = (11, 8), (7, 8), (2, 8), (8,), (8,)
    return [
        (codes(2, 5) % 11).astype(np.int32),
        (codes(2, 5, seed=1) % 2).astype(np.int32) if segments else None,
        *five(lambda index: codes(*shapes[index], dtype=dtype, seed=index)),
        np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]) if mask else None,
        *five(lambda index: scales(seed=index)),
        *five(lambda index: codes(dtype=dtype, seed=index, spread=9)),
    ]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("everything", [False, True])
def test_quantized_embedding(dtype, everything):
    inputs = quantized_embedding(dtype, segments=everything, mask=everything)
    weights = [*range(2, 7), *range(8, 18)]
    check("QEmbedLayerNormalization", *inputs, outputs=2, constant=weights, epsilon=1e-3)


@pytest.mark.parametrize(
    ("index", "value", "cause"),
    [
        (0, np.full((2, 5), 11, np.int32), "11"),
        (0, np.zeros(5, np.int32), r"input_ids must have the shape \[\?, \?\]"),
        (3, codes(4, 8), "4"),
        (8, scales(5), "reshape"),
        (10, None, "needs input 10"),
    ],
)
def test_bad_quantized_embedding(index, value, cause):
    inputs = quantized_embedding()
    inputs[index] = value
    assert_fails(cause, "QEmbedLayerNormalization", *inputs, outputs=2)


@examples(60)
@given(
    rows=st.sampled_from([(), (0,), (1,), (2, 2), (5,), (3, 20)]),
    depth=st.sampled_from([1, 33, 64, 301]),
    columns=st.sampled_from([1, 9, 139]),
    block_size=st.sampled_from([16, 64, 256]),
    quant_type=st.sampled_from([0, 1]),
    transposed=st.booleans(),
    constant=st.sampled_from([(), (1, 2)]),
)
def test_matmul_bnb4(rows, depth, columns, block_size, quant_type, transposed, constant):
    count = depth * columns
    weights = codes(-(-count // 2)), scales(-(-count // block_size), around=0.2)
    options = {"K": depth, "N": columns, "block_size": block_size, "quant_type": quant_type}
    if transposed:
        check("MatMulBnb4", normal(*rows, depth), *weights, **options, constant=constant)
        return
    # onnxruntime gets this form wrong, so it only says what the weights are.
    (matrix,) = check("MatMulBnb4", np.eye(depth, dtype=np.float32), *weights, **options)
    a = normal(*rows, columns)
    y = run("MatMulBnb4", a, *weights, **options, transB=0, constant=constant)
    assert_same(y, [a @ matrix.T], 2e-5)


BNB4 = {"K": 32, "N": 2, "block_size": 16, "quant_type": 1}


def test_matmul_bnb4_in_float16():
    a, largest = normal(3, 32, dtype=np.float16), scales(4).astype(np.float16)
    (wide,) = check("MatMulBnb4", np.float32(a), codes(32), np.float32(largest), **BNB4)
    assert_same(run("MatMulBnb4", a, codes(32), largest, **BNB4), [np.float16(wide)], 1e-3)


def test_matmul_bnb4_of_no_depth_is_zero():
    (y,) = run("MatMulBnb4", normal(3, 0), codes(0), scales(0), **BNB4 | {"K": 0})
    assert_same(y, np.zeros((3, 2), np.float32))


@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        ((normal(31), codes(32), scales(4)), {}, "cannot multiply"),
        ((normal(32), codes(31), scales(4)), {}, "weights have the shape"),
        ((normal(32), codes(32), scales(3)), {}, "scales have the shape"),
        ((normal(32), codes(32), scales(4)), {"quant_type": 2}, "quant_type"),
        ((normal(32), codes(32), scales(4)), {"block_size": 0}, "power of two"),
        ((normal(32), codes(32), scales(4)), {"N": -2}, "negative"),
        ((normal(32), codes(32), scales(4)), {"N": 2**62}, "overflow|too large"),
    ],
)
def test_bad_matmul_bnb4(inputs, attributes, cause):
    assert_fails(cause, "MatMulBnb4", *inputs, **BNB4 | attributes)


def group_index(kind, depth, block_size):
    in_order = (np.arange(depth) // block_size).astype(np.int32)
    generator = np.random.default_rng(depth)
    if kind == "uneven":
        return generator.integers(0, in_order[-1] + 1, depth, np.int32)
    return in_order if kind == "in order" else generator.permutation(in_order)


@examples(80)
@given(
    rows=st.sampled_from([(), (1,), (2, 5)]),
    depth=st.sampled_from([16, 41, 96]),
    bits=st.sampled_from([2, 4, 8]),
    groups=st.sampled_from(["in order", "shuffled", "uneven"]),
    zero_kind=st.sampled_from(["none", "packed", "float"]),
    with_bias=st.booleans(),
    constant=st.sampled_from([(), (1, 4), (1, 2, 3, 4, 5)]),
)
def test_matmul_nbits_with_group_index(rows, depth, bits, groups, zero_kind, with_bias, constant):
    def unpacked(packed):
        fields = packed[..., None] >> np.arange(0, 8, bits) & (2**bits - 1)
        return fields.reshape(len(packed), -1).astype(np.float32)

    columns, blocks = 9, -(-depth // 16)
    index = group_index(groups, depth, 16)
    b, scale = codes(columns, blocks, 2 * bits), scales(columns, blocks) / 2**bits * 9
    packed_zeros, float_zeros = codes(columns, -(-blocks * bits // 8)), normal(columns, blocks)
    zeros, offsets = {
        "none": (None, np.full_like(scale, 2 ** (bits - 1))),
        "packed": (packed_zeros, unpacked(packed_zeros)),
        "float": (float_zeros, float_zeros),
    }[zero_kind]
    a, bias = normal(*rows, depth), normal(columns) if with_bias else None
    weights = (unpacked(b)[:, :depth] - offsets[:, index]) * scale[:, index]
    expected = a @ weights.T + (bias if with_bias else 0)
    inputs = a, b, scale, zeros, index, bias
    options = {"K": depth, "N": columns, "bits": bits, "block_size": 16, "constant": constant}
    assert_same(run("MatMulNBits", *inputs, **options), [expected], 2e-5)
    # With g_idx, onnxruntime has only 4 bits, and ignores packed zero points.
    if bits == 4 and zero_kind != "packed":
        check("MatMulNBits", *inputs, **options | {"constant": {*constant, 5}})


NBITS = {"K": 32, "N": 2, "block_size": 16, "constant": (1, 2, 4)}
SHUFFLED = group_index("shuffled", 32, 16)


@pytest.mark.parametrize(
    ("groups", "kernels"),
    [("in order", ["LowBitMatMul"]), ("shuffled", ["Gather", "LowBitMatMul"])],
)
def test_equal_groups_keep_the_packed_product(groups, kernels):
    inputs = normal(3, 32), codes(2, 2, 8), scales(4), None, group_index(groups, 32, 16)
    assert check_rewrite(*node_model("com.microsoft.MatMulNBits", *inputs, **NBITS)) == kernels


@pytest.mark.parametrize(
    ("a", "b", "groups", "cause"),
    [
        (normal(33), codes(2, 2, 8), SHUFFLED, r"A must have the shape \[\.\.\., 32\], not \[33\]"),
        (normal(32), codes(2, 2, 7), SHUFFLED, "weights have the shape"),
        (normal(32), codes(2, 2, 8), SHUFFLED[1:], "g_idx must have the shape"),
        (normal(32), codes(2, 2, 8), SHUFFLED + 1, "names the group 2"),
        (normal(32), codes(2, 2, 8), SHUFFLED - 1, "names the group -1"),
    ],
)
def test_bad_group_index(a, b, groups, cause):
    assert_fails(cause, "MatMulNBits", a, b, scales(4), None, groups, **NBITS)
