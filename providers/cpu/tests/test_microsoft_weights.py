"""The less common formats that onnxruntime's quantizers give weights."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_rewrite,
    examples,
    node_model,
    normal,
    run_cpu,
    run_onnxruntime,
)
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
        (1, np.zeros((1, 2, 5), np.int32), "segment_ids must have"),
        (3, codes(4, 8), "4"),
        (7, np.ones(5, np.int32), "mask must have"),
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


# By `packed_type`: the elements and the bytes of a block.
PACKED_BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    30: (1, 2),
    2: (32, 18),
    6: (32, 22),
    8: (32, 34),
    20: (32, 18),
    13: (256, 176),
    14: (256, 210),
    23: (256, 136),
    42: (64, 18),
}


@pytest.mark.parametrize("kind", PACKED_BLOCKS)
def test_gather_packed(kind):
    elements, size = PACKED_BLOCKS[kind]
    table = codes(5, 3 * size) & 0b10111111  # No scale is then an infinity or a NaN.
    indices = np.array([[4, 0, -1], [2, 5, 2]], np.int32 if kind % 4 else np.int64)
    options = {"K": 3 * elements, "packed_type": kind, "constant": [0]}
    (floats,) = check("GatherPacked", table, indices, output_dtype=1, **options)
    assert_same(
        run("GatherPacked", table, indices, **options), [floats.astype(ml_dtypes.bfloat16)], 0
    )


@pytest.mark.parametrize(
    ("table", "attributes", "cause"),
    [
        (codes(2, 17), {}, "rows of 18 bytes"),
        (codes(0, 18), {}, "rows of 18 bytes"),
        (codes(2, 18), {"K": 31}, "multiple of 32"),
        (codes(2, 18), {"output_dtype": 6}, "output_dtype"),
        (codes(2, 66), {"K": 256, "packed_type": 16}, "quantize the table to Q4_0"),
    ],
)
def test_bad_gather_packed(table, attributes, cause):
    assert_fails(cause, "GatherPacked", table, [0], **{"K": 32, "packed_type": 2} | attributes)


def q4_blob(depth, columns, kind):
    """The blob of MatMulFpQ4, and the matrix that it stands for."""
    block_size = 64 if kind == 2 else 32
    shape = columns, -(-depth // block_size), 1
    scale, steps = scales(*shape), codes(*shape[:2], block_size) % 16
    zero = codes(*shape) % 16 if kind == 1 else np.full(shape, 8, np.uint8)
    halves = steps.reshape(*shape[:2], -1, 2, 16)
    packed = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*shape[:2], -1)
    blob = np.concatenate([scale.view(np.uint8), *[zero] * (kind == 1), packed], axis=-1)
    matrix = ((np.float32(steps) - zero) * scale).reshape(columns, -1)[:, :depth].T
    return blob.ravel(), matrix


@pytest.mark.parametrize("kind", [0, 1, 2])
@pytest.mark.parametrize("depth", [64, 100])
def test_matmul_fp_q4(kind, depth):
    a, (blob, matrix) = normal(2, 3, depth), q4_blob(depth, 7, kind)
    inputs, options = (a, blob, matrix.shape), {"blk_quant_type": kind, "constant": [1, 2]}
    assert_same(run("MatMulFpQ4", *inputs, **options), [a @ matrix], 2e-5)


@pytest.mark.parametrize("kind", [0, 1])
def test_matmul_fp_q4_beside_onnxruntime(kind):
    blob, matrix = q4_blob(100, 7, kind)
    inputs, options = (normal(3, 100), blob, matrix.shape), {"blk_quant_type": kind}
    model, feeds = node_model("com.microsoft.MatMulFpQ4", *inputs, **options, constant=[1, 2])
    try:
        expected = run_onnxruntime(model, feeds)
    except Exception as error:
        if "not yet supported on this hardware" in str(error):
            pytest.skip("onnxruntime has no MatMulFpQ4 for this processor")
        raise
    assert_same(run_cpu(model, feeds), expected, 2e-5)


@pytest.mark.parametrize(
    ("blob", "shape", "options", "cause"),
    [
        (codes(41), (32, 2), {}, "must be 42 bytes"),
        (codes(42), (32, 2, 1), {}, "B_shape"),
        (codes(42), (32, 2), {"blk_quant_type": 3}, "not 3"),
        (codes(42), (32, 2), {"constant": [2]}, "must be constants"),
    ],
)
def test_bad_matmul_fp_q4(blob, shape, options, cause):
    assert_fails(cause, "MatMulFpQ4", normal(32), blob, shape, **{"constant": [1, 2]} | options)
