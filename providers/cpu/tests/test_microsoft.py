"""com.microsoft's operators, against onnxruntime. Its attention is with the standard one."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    cpu_session,
    examples,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
)
from hypothesis import given, strategies as st
from onnx import helper
from quantized_testing import assert_nearly_same_codes, codes, middle, scales

import epkit


def check(op_type, *inputs, tolerance=2e-5, **options):
    """Also checks that the inferred types are the real ones."""
    model, feeds = node_model(f"com.microsoft.{op_type}", *inputs, **options)
    with cpu_session(model) as session:
        actual, inferred = session.run(None, feeds), session.get_outputs()
    for got, wanted, promised in zip(actual, run_onnxruntime(model, feeds), inferred, strict=True):
        assert promised.type == f"tensor({got.dtype})".replace("float32", "float")
        assert not promised.shape or len(promised.shape) == got.ndim
        if got.dtype.itemsize == 1:
            assert_nearly_same_codes(got, wanted, share=0.03)
        else:
            assert_same(got, wanted, tolerance)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gelu", [], {}),
        ("BiasGelu", [normal(9)], {}),
        ("FastGelu", [], {}),
        ("FastGelu", [normal(9)], {}),
        ("QuickGelu", [], {}),
        ("QuickGelu", [], {"alpha": 1.0}),
    ],
)
def test_gelus(op_type, inputs, attributes):
    check(op_type, 3 * normal(2, 3, 9), *inputs, **attributes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("skip", [(2, 3, 20), (1, 3, 20), (3, 20)])
@pytest.mark.parametrize(
    ("op_type", "vectors"),
    [
        ("SkipLayerNormalization", 1),
        ("SkipLayerNormalization", 3),
        ("SkipSimplifiedLayerNormalization", 1),
        ("SkipSimplifiedLayerNormalization", 2),
    ],
)
def test_skip_layer_norms(op_type, vectors, skip, dtype):
    inputs = [normal(2, 3, 20, dtype=dtype), normal(*skip, dtype=dtype, seed=1)]
    inputs += [normal(20, dtype=dtype, seed=seed) for seed in range(vectors)]
    model, feeds = node_model(f"com.microsoft.{op_type}", *inputs, outputs=4, epsilon=1e-3)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    tolerance = 1e-5 if dtype == np.float32 else 4e-3
    assert_same(run_cpu(model, feeds), run_onnxruntime(model, feeds), tolerance)


@pytest.mark.parametrize(("axis", "scale"), [(-1, (5,)), (1, (3, 5))])
def test_simplified_layer_norm(axis, scale):
    check_node(
        "SimplifiedLayerNormalization", normal(2, 3, 5), normal(*scale), axis=axis, outputs=2
    )


@pytest.mark.parametrize("everything", [False, True])
def test_embed_layer_norm(everything):
    def ids(limit, seed):
        return (codes(2, 5, seed=seed) % limit).astype(np.int32) if everything or not seed else None

    mask = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], np.int32) if everything else None
    tables = normal(11, 8), normal(7, 8), normal(2, 8) if everything else None
    inputs = (ids(11, 0), ids(2, 1), *tables, normal(8), normal(8, seed=1), mask, ids(7, 2))
    check("EmbedLayerNormalization", *inputs, outputs=3, constant=range(2, 7))


@pytest.mark.parametrize(
    ("left", "right", "attributes"),
    [
        ((2, 3, 4), (4, 5), {"alpha": 0.5}),
        ((2, 4, 3), (2, 5, 4), {"transA": 1, "transB": 1}),
        ((3, 2, 4), (2, 4, 5), {"transBatchA": 1}),
        (
            (4, 2, 6, 3),
            (5, 2, 6, 4),
            {"transBatchA": 1, "transBatchB": 1, "transA": 1, "transB": 1},
        ),
        ((4,), (5, 4), {"transB": 1}),
    ],
)
def test_fused_matmul(left, right, attributes):
    check("FusedMatMul", normal(*left), normal(*right), **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_gemm_and_conv(activation, parameters):
    named = dict(zip(("activation_alpha", "activation_beta"), parameters, strict=False))
    inputs = normal(3, 4), normal(5, 4), normal(5)
    check("FusedGemm", *inputs, transB=1, beta=0.5, activation=activation, constant=[1], **named)
    listed = {"activation_params": parameters} if parameters else {}
    inputs = normal(1, 4, 6, 6), normal(6, 2, 3, 3), normal(6), normal(1, 6, 4, 4)
    check("FusedConv", *inputs, group=2, activation=activation, constant=[1, 2], **listed)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Elu", {"alpha": 0.7}),
        ("ParametricSoftplus", {"alpha": 0.7, "beta": 1.5}),
        ("ScaledTanh", {"alpha": 0.7, "beta": 1.5}),
        ("Selu", {"alpha": 0.7, "gamma": 1.5}),
        ("Softplus", {}),
        ("Softsign", {}),
        ("ThresholdedRelu", {"alpha": 0.7}),
    ],
)
def test_activations_that_only_fused_gemm_has(activation, parameters):
    named = {f"activation_{name}": value for name, value in parameters.items()}
    check("FusedGemm", normal(3, 4), normal(4, 5), normal(5), activation=activation, **named)


@pytest.mark.parametrize("columns", [(), (21,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("bias", [None, normal(21)])
def test_products_to_float(columns, dtype, bias):
    # onnxruntime saturates on large weights, on some processors.
    b, zero = codes(24, 21, dtype=dtype, spread=12), codes(*columns, dtype=dtype, spread=2)
    a, scale = normal(2, 5, 24), scales(*columns)
    check("DynamicQuantizeMatMul", a, b, scale, zero, bias, constant=[1, 2, 3, 4])
    check("MatMulIntegerToFloat", codes(2, 5, 24), b, scales(), scale, np.uint8(99), zero, bias)


@pytest.mark.parametrize("c", [None, (), (7,), (5, 1), (5, 7)])
@pytest.mark.parametrize("y", [(), (np.float32(0.1), np.uint8(100))])
@pytest.mark.parametrize("flip", [0, 1])
def test_qgemm(c, y, flip):
    a = codes(*(5, 16)[:: 1 - 2 * flip]), scales(), np.uint8(128)
    b = codes(*(16, 7)[:: 1 - 2 * flip], dtype=np.int8, spread=12), scales(7), np.zeros(7, np.int8)
    bias = None if c is None else codes(*c).astype(np.int32) * 9
    check("QGemm", *a, *b, bias, *y, transA=flip, transB=flip, alpha=0.7, constant=[3, 4, 5])


@examples(100)
@given(
    rows=st.sampled_from([1, 2, 3, 7, 200]),
    depth=st.sampled_from([16, 40, 96, 300]),
    columns=st.sampled_from([1, 9, 32, 139]),
    bits=st.sampled_from([2, 4, 8]),
    block_size=st.sampled_from([16, 32, 128, 512]),
    zero_kind=st.sampled_from(["none", "packed", "float"]),
    constant=st.sampled_from([(5,), (1, 2, 5), (1, 2, 3, 5)]),
)
def test_matmul_nbits(rows, depth, columns, bits, block_size, zero_kind, constant):
    def unpacked(packed):
        fields = packed[..., None] >> np.arange(0, 8, bits) & (2**bits - 1)
        return fields.reshape(*packed.shape[:-1], -1).astype(np.float64)

    blocks = -(-depth // block_size)
    b, scale = codes(columns, blocks, block_size * bits // 8), scales(columns, blocks) / 2**bits * 9
    packed_zeros, float_zeros = codes(columns, -(-blocks * bits // 8)), normal(columns, blocks)
    zeros, offsets = {
        "none": (None, np.full_like(scale, 2 ** (bits - 1))),
        "packed": (packed_zeros, unpacked(packed_zeros)[:, :blocks]),
        "float": (float_zeros, float_zeros),
    }[zero_kind]
    weights = ((unpacked(b) - offsets[..., None]) * scale[..., None]).reshape(columns, -1)
    a, bias = normal(1, rows, depth), normal(columns)
    inputs = (a, b, scale, zeros, None, bias)
    options = {
        "K": depth,
        "N": columns,
        "bits": bits,
        "block_size": block_size,
        "constant": constant,
    }
    expected = (a @ weights[:, :depth].T + bias).astype(np.float32)
    assert_same(run_node("com.microsoft.MatMulNBits", *inputs, **options), [expected], 2e-5)
    if block_size <= 128 and zero_kind != "float":
        check("MatMulNBits", *inputs, **options)


@examples(30)
@given(
    rows=st.sampled_from([1, 2, 3, 7, 70]),
    depth=st.sampled_from([32, 80, 384]),
    block_size=st.sampled_from([16, 32, 128]),
    with_zeros=st.booleans(),
)
def test_matmul_nbits_at_int8_accuracy(rows, depth, block_size, with_zeros):
    """Inputs that int8 holds exactly must give the same result as in float."""
    blocks = -(-depth // block_size)
    a = codes(rows, depth, dtype=np.int8).clip(-127).astype(np.float32)
    a[0], a[:, ::16] = 127, 127
    a *= scales(rows, blocks).repeat(block_size, axis=1)[:, :depth]
    b = codes(75, blocks, block_size // 2)
    b[0] = 255
    zeros = codes(75, -(-blocks // 2)) if with_zeros else None
    inputs = (a, b, scales(75, blocks), zeros, None, normal(75))
    options = {"K": depth, "N": 75, "block_size": block_size, "constant": (1, 2, 3, 5)}
    op = "com.microsoft.MatMulNBits"
    # In float, since at int8 accuracy onnxruntime on Arm cuts the scales down to bfloat16.
    expected = run_onnxruntime(*node_model(op, *inputs, **options))
    assert_same(run_node(op, *inputs, accuracy_level=4, **options), expected, 1e-4)


def test_matmul_nbits_at_int8_accuracy_keeps_zeros_and_nans():
    a = np.zeros((2, 32), np.float32)
    a[1, 5] = np.nan
    options = {"K": 32, "N": 1, "block_size": 32, "accuracy_level": 4}
    (y,) = run_node("com.microsoft.MatMulNBits", a, codes(1, 1, 16), scales(1), **options)
    np.testing.assert_array_equal(y, [[0], [np.nan]])


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("outlier", [np.inf, -(2.0**127)])
def test_matmul_nbits_of_an_outlier_is_not_nan(rows, outlier):
    a = np.zeros((rows, 32), np.float32)
    a[-1, 5] = outlier
    ones = np.full((1, 1, 16), 0x99, np.uint8)  # The zero point is 8.
    options = {"K": 32, "N": 1, "block_size": 32}
    (y,) = run_node("com.microsoft.MatMulNBits", a, ones, np.float32([0.5]), **options)
    np.testing.assert_array_equal(y, a[:, 5:6] / 2)


def test_matmul_nbits_without_weights_gives_its_bias():
    inputs = normal(3, 32), codes(0, 1, 16), scales(0), None, None, normal(5)
    check("MatMulNBits", *inputs, K=32, N=5, block_size=32, constant=[5])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_gather_from_packed_bytes(bits, with_zeros):
    zeros = codes(9, -(-3 * bits // 8)) if with_zeros else None
    inputs = codes(9, 48 * bits // 8), np.array([[8, 0], [-2, 3]]), scales(9, 3), zeros
    check("GatherBlockQuantized", *inputs, bits=bits, block_size=16, constant=[0, 2, 3])


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (1, 1), (2, 1), (-1, -1)])
def test_gather_from_four_bit_types(dtype, gather_axis, quantize_axis):
    blocks = [3, 20, 34]
    blocks[quantize_axis] = -(-blocks[quantize_axis] // 16)
    inputs = codes(3, 20, 34).astype(dtype), [2, 0], scales(*blocks), codes(*blocks).astype(dtype)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    check("GatherBlockQuantized", *inputs, block_size=16, constant=[0, 2, 3], **axes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(("parameters", "attributes"), [((), {}), ((4,), {"axis": 2})])
def test_quantize_and_dequantize(dtype, parameters, attributes):
    scale, zero = scales(*parameters), codes(*parameters, dtype=dtype, spread=5)
    check("QuantizeLinear", normal(2, 3, 4), scale, zero, **attributes)
    check("DequantizeLinear", codes(2, 3, 4, dtype=dtype), scale, zero, **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_operators(dtype):
    def coded(*shape, seed=0):
        zero = codes(dtype=dtype, seed=seed, spread=20)
        return codes(*shape, dtype=dtype, seed=seed), scales(seed=seed), zero

    x, y = coded(2, 3, 6, 45), (np.float32(0.03), middle(dtype))
    for other in (coded(2, 3, 6, 45, seed=1), coded(3, 1, 1, seed=1), coded(seed=1)):
        check("QLinearAdd", *x, *other, *y)
        check("QLinearAdd", *other, *x, *y)
        check("QLinearMul", *x, *other, *y)
    check("QLinearSigmoid", *x, np.float32(1 / 256), None)
    check("QLinearLeakyRelu", *x, *y, alpha=0.2)
    check("QLinearWhere", normal(6, 45) > 0, *x, *coded(45, seed=1), *y)
    check("QLinearConcat", *y, *x, *coded(2, 1, 6, 45, seed=1), axis=1)
    for channels_last in (0, 1):
        check("QLinearGlobalAveragePool", *x, *y, channels_last=channels_last)
        check("QLinearAveragePool", *x, *y, kernel_shape=[2, 3], channels_last=channels_last)
    weights = codes(4, 45, 2, 2, dtype=np.int8, spread=12), scales(4) / 9, np.zeros(4, np.int8)
    check("QLinearConv", *x, *weights, *y, channels_last=1, constant=[3, 4, 5])


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax(opset):
    inputs = codes(4, 3, 5), scales(), np.uint8(7), np.float32(1 / 256), np.uint8(0)
    model, feeds = node_model(
        "com.microsoft.QLinearSoftmax", *inputs, axis=1, constant=[1, 2, 3, 4]
    )
    model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    assert_nearly_same_codes(run_cpu(model, feeds)[0], run_onnxruntime(model, feeds)[0])


NBITS = {"K": 32, "N": 2, "block_size": 16}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("MatMulNBits", (normal(32), codes(2, 2, 7), scales(4)), NBITS, "weights have the shape"),
        ("MatMulNBits", (normal(32), codes(2, 2, 8), scales(3)), NBITS, "scales have the shape"),
        ("MatMulNBits", (normal(31), codes(2, 2, 8), scales(4)), NBITS, "cannot multiply"),
        ("MatMulNBits", (normal(32), codes(2, 2, 8), scales(4)), NBITS | {"bits": 3}, "not 3"),
        ("MatMulNBits", (normal(32), codes(2, 2, 8), scales(4)), {"K": 32}, "'N' is missing"),
        ("GatherBlockQuantized", (codes(4, 128), [0], scales(4, 3)), {}, "broadcast"),
        ("FusedConv", (normal(1, 1, 3), normal(1, 1, 1)), {"activation": "Elu"}, "Elu"),
        ("FusedConv", (normal(1, 1, 3), normal(1, 1, 1)), {"pads": [0.5, 0.5]}, "integers"),
        ("Gelu", (normal(2),), {"outputs": 2}, "at most 1 outputs"),
        ("Attention", (normal(1, 2, 3), normal(3, 6)), {"outputs": 3}, "at most 2 outputs"),
        ("DequantizeLinear", (codes(2), codes()), {}, "input 1 .* not uint8"),
        (
            "MatMulIntegerToFloat",
            (codes(2, 2),) * 2 + (codes(), scales()),
            {},
            "input 2 .* not uint8",
        ),
        ("SkipLayerNormalization", (normal(2, 3),), {}, "needs input 1"),
        ("QLinearAdd", (normal(2), scales(), None) * 2 + (scales(),), {}, "int8 or uint8"),
    ],
)
def test_bad_input(op_type, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(f"com.microsoft.{op_type}", *inputs, **attributes)
