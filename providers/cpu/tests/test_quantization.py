import ml_dtypes
import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    examples,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
    run_reference,
)
from hypothesis import given, strategies as st
from onnx import TensorProto
from quantized_testing import assert_nearly_same_codes, byte_types, codes, middle, scales

import epkit

INTEGER_CODES = [np.uint8, np.int8, np.uint16, np.int16]
INTEGER_CODES += [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
FLOAT_CODES = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn]


@st.composite
def granularities(draw):
    """The shapes of a tensor and of its scale, and the attributes that relate them."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 9, 20]), max_size=3))
    kind = draw(st.sampled_from(["tensor", "axis", "block"])) if shape else "tensor"
    if kind == "tensor":
        return shape, [], {}
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    if kind == "axis":
        return shape, [shape[axis]], {"axis": axis}
    block = draw(st.integers(1, 10))
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // block)
    return shape, blocks, {"axis": axis, "block_size": block}


@examples(120)
@given(
    granularities(),
    st.sampled_from(INTEGER_CODES + FLOAT_CODES),
    st.sampled_from([np.float32, np.float16]),
)
def test_quantize_and_dequantize(granularity, dtype, real):
    shape, parameters, attributes = granularity
    scale = scales(*parameters, around=0.1).astype(real)
    zero = (codes(*parameters) % (2 if dtype in INTEGER_CODES else 1)).astype(dtype)
    options = {"opset": 25, **attributes}
    x = normal(*shape, dtype=real)
    (quantized,) = run_node("QuantizeLinear", x, scale, zero, **options)
    # Halves are divided in float32, as by onnxruntime.
    wide = node_model("QuantizeLinear", np.float32(x), np.float32(scale), zero, **options)
    assert_same(quantized, run_reference(*wide)[0], 0)
    check_node("DequantizeLinear", quantized, scale, zero, oracle=run_reference, **options)


@pytest.mark.parametrize(("options", "code"), [({}, 203), ({"precision": 10}, 202)])
def test_quantizing_divides_in_float16_only_when_told_to(options, code):
    """The quotient is 202.55, which is 202.5 in float16."""
    (y,) = run_node("QuantizeLinear", np.float16([20.25]), np.float16(0.1), opset=25, **options)
    assert y.tolist() == [code]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantizing_rounds_ties_to_even_before_adding_the_zero_point_and_saturates(dtype):
    x = np.array([0.5, 1.5, 2.5, -0.5, 1e30, -1e30, np.inf, -np.inf], np.float32)
    (y,) = run_node("QuantizeLinear", x, np.float32(1), dtype(3))
    high, low = np.iinfo(dtype).max, np.iinfo(dtype).min
    assert y.tolist() == [3, 5, 5, 3, high, low, high, low]


@pytest.mark.parametrize(
    "x",
    [normal(3, 7001), np.abs(normal(5)), -np.abs(normal(33)), np.zeros(4, np.float32), normal()],
)
def test_dynamic_quantize(x):
    check_node("DynamicQuantizeLinear", x, outputs=3, oracle=run_reference, tolerance=0)


@examples(100)
@given(
    rows=st.sampled_from([0, 1, 2, 5, 7, 13, 140]),
    depth=st.sampled_from([0, 1, 3, 8, 16, 23, 65, 256]),
    columns=st.sampled_from([1, 7, 16, 33, 70]),
    batches=st.sampled_from([((), ()), ((2,), ()), ((), (3,)), ((2, 1), (3,))]),
    types=st.tuples(byte_types, byte_types),
    spread=st.sampled_from([None, 10, 22]),
    by_line=st.tuples(st.booleans(), st.booleans()),
    constant=st.sampled_from([(), (1,), (1, 3)]),
)
def test_matmul_integer_is_exact(rows, depth, columns, batches, types, spread, by_line, constant):
    a = codes(*batches[0], rows, depth, dtype=types[0])
    b = codes(*batches[1], depth, columns, dtype=types[1], spread=spread)
    a_zero = codes(*[rows] * by_line[0], dtype=types[0], seed=1)
    b_zero = codes(*[columns] * by_line[1], dtype=types[1], seed=2, spread=spread and 2)
    expected = (a.astype(np.int32) - a_zero[..., None]) @ (b.astype(np.int32) - b_zero)
    assert_same(run_node("MatMulInteger", a, b, a_zero, b_zero, constant=constant), [expected])


@pytest.mark.parametrize("weight", [127, -128, 33, -33, 32, -32])
@pytest.mark.parametrize("large_rows", [8, 512])
def test_products_never_saturate(weight, large_rows):
    a = np.full((7, 512), 255, np.uint8)
    b = np.ones((512, 40), np.int8)
    b[:large_rows] = weight
    assert_same(run_node("MatMulInteger", a, b, constant=[1]), [a.astype(np.int32) @ b])


def test_matmul_integer_with_zero_points_for_each_matrix():
    a, b, a_zero, b_zero = codes(2, 3, 5), codes(2, 5, 4), codes(2, 3, 1), codes(2, 1, 4)
    expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    assert_same(run_node("MatMulInteger", a, b, a_zero, b_zero), [expected])


@pytest.mark.parametrize(("left", "right"), [((5,), (5, 3)), ((2, 5), (5,)), ((5,), (2, 5, 3))])
def test_matmul_integer_of_vectors(left, right):
    a, b = codes(*left), codes(*right, seed=1)
    assert_same(run_node("MatMulInteger", a, b), [a.astype(np.int32) @ b])


@examples(30)
@given(byte_types, byte_types, st.booleans(), st.booleans())
def test_qlinear_matmul(a_type, b_type, by_row, by_column):
    rows, columns = [6] * by_row, [19] * by_column
    a = codes(6, 40, dtype=a_type), scales(*rows), codes(*rows, dtype=a_type, spread=9)
    b = codes(40, 19, dtype=b_type), scales(*columns), codes(*columns, dtype=b_type, spread=9)
    y_scale, y_zero = scales(*rows, around=0.3), codes(*rows, dtype=a_type, spread=9, seed=1)
    left = (a[0].astype(float) - a[2][..., None]) * a[1][..., None]
    real = left @ ((b[0].astype(float) - b[2]) * b[1])
    limits = np.iinfo(a_type)
    expected = (np.rint(real / y_scale[..., None]) + y_zero[..., None]).clip(limits.min, limits.max)
    (y,) = run_node("QLinearMatMul", *a, *b, y_scale, y_zero, constant=range(1, 8))
    assert_nearly_same_codes(y, expected.astype(a_type))


@st.composite
def convolutions(draw):
    """The shapes of an input and of its weights, and the attributes."""
    rank = draw(st.integers(1, 3))
    group, inputs, outputs = draw(
        st.sampled_from([(1, 3, 20), (1, 8, 5), (1, 32, 17), (1, 256, 4), (2, 3, 2), (37, 1, 1)])
    )

    def per_axis(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    attributes = {"strides": per_axis(1, 3), "dilations": per_axis(1, 2), "group": group}
    attributes["pads"] = per_axis(0, 2, 2 * rank)
    x = (draw(st.integers(1, 2)), group * inputs, *per_axis(5, 8))
    return x, (group * outputs, inputs, *per_axis(1, 3)), attributes


def exact_convolution(x, x_zero, w, w_zero, attributes):
    """In float32, on halves of the bits, which keeps the sums of these tests below 2**24."""
    x = x.astype(np.int32) - x_zero
    w = (w.astype(np.int32).T - w_zero).T.astype(np.float32)
    high, low = (
        run_onnxruntime(*node_model("Conv", part.astype(np.float32), w, **attributes))[0]
        for part in (x >> 4, x & 15)
    )
    return 16 * high.astype(np.int32) + low.astype(np.int32)


@examples(80)
@given(convolutions(), byte_types, byte_types, st.sampled_from([None, 20]), st.booleans())
def test_conv_integer_is_exact(convolution, x_type, w_type, spread, constant):
    x_shape, w_shape, attributes = convolution
    x, x_zero = codes(*x_shape, dtype=x_type), codes(dtype=x_type, seed=3)
    w, w_zero = (
        codes(*w_shape, dtype=w_type, spread=spread),
        codes(w_shape[0], dtype=w_type, spread=3),
    )
    y = run_node("ConvInteger", x, w, x_zero, w_zero, constant=[1, 3] * constant, **attributes)
    assert_same(y, [exact_convolution(x, x_zero, w, w_zero, attributes)])


@pytest.mark.parametrize("channels", [32, 96, 512, 544])
@pytest.mark.parametrize("weight", [None, 127, -128])
@pytest.mark.parametrize(
    ("usual", "share"), [(0, 0), (32, 0), (32, 0.002), (33, 0), (64, 0.002), (9, 0.01)]
)
def test_small_inputs_and_their_outliers_are_exact(channels, weight, usual, share):
    """32 and 64 are the most that eight and four inputs can each be, to be summed in 16 bits."""
    shape, attributes = (2, channels, 5, 4), {"pads": [1, 1, 1, 1]}
    large = np.random.default_rng(0).random(shape) < share
    x = np.where(large, codes(*shape), np.uint8(usual))
    w = codes(83, channels, 2, 3, dtype=np.int8)
    w[:40] = weight or w[:40]
    expected = exact_convolution(x, 0, w, 0, attributes)
    assert_same(run_node("ConvInteger", x, w, constant=[1], **attributes), [expected])
    signed = (x ^ 128).view(np.int8), w, np.int8(-128)
    assert_same(run_node("ConvInteger", *signed, constant=[1], **attributes), [expected])


@examples(30)
@given(convolutions(), byte_types, st.booleans())
def test_qlinear_conv(convolution, dtype, by_channel):
    x_shape, w_shape, attributes = convolution
    channels = [w_shape[0]] * by_channel
    x = codes(*x_shape, dtype=dtype), scales(), codes(dtype=dtype, spread=20)
    w = codes(*w_shape, dtype=np.int8, spread=12), scales(*channels), np.zeros(channels, np.int8)
    bias = codes(w_shape[0], dtype=np.int16).astype(np.int32) // 8
    inputs = (*x, *w, scales(around=0.1), middle(dtype), bias)
    model, feeds = node_model("QLinearConv", *inputs, constant=range(1, 9), **attributes)
    assert_nearly_same_codes(run_cpu(model, feeds)[0], run_onnxruntime(model, feeds)[0])


PACKED_FORMATS = {
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
    "q1_0": (128, 18),
    "q2_0": (64, 18),
}


@pytest.mark.parametrize("name", PACKED_FORMATS)
def test_dequantize_packed(name):
    elements, size = PACKED_FORMATS[name]
    options = {"format": f"gguf:{name}", "shape": [20, 2 * elements], "opset": 29}
    with np.errstate(all="ignore"):
        check_node("DequantizePacked", codes(40 * size), oracle=run_reference, **options)


def test_formats_with_codebooks_are_refused():
    options = {"format": "gguf:iq1_s", "shape": [256], "output_dtype": TensorProto.FLOAT}
    with pytest.raises(epkit.Error, match="codebook"):
        run_node("DequantizePacked", codes(50), opset=29, **options)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("QuantizeLinear", (normal(2, 3), scales(4)), {}, r"should have the shape \[3\]"),
        ("QuantizeLinear", (normal(2, 3), scales(3)), {"axis": 2}, "axis 2"),
        ("DequantizeLinear", (codes(2, 8), scales(2, 3)), {"block_size": 4}, r"shape \[2, 2\]"),
        ("DequantizeLinear", (codes(2, 3), scales(3), codes(2)), {}, "zero point"),
        ("MatMulInteger", (codes(2, 3), codes(4, 5)), {}, "cannot multiply"),
        ("MatMulInteger", (codes(2, 3), codes(3, 5), codes(), codes(4)), {}, "zero point"),
        ("ConvInteger", (codes(1, 3, 4), codes(2, 2, 1)), {}, "channels"),
    ],
)
def test_bad_input(op, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(op, *inputs, **attributes)
