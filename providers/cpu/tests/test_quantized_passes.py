"""The rewrites of quantized graphs, and the near misses that they must leave alone."""

import ml_dtypes
import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    cpu_session,
    normal,
    run_cpu,
    run_onnxruntime,
    text_model,
)
from onnx import numpy_helper
from quantized_testing import assert_nearly_same_codes, codes, scales

FEEDS = {"x": normal(2, 8, 8, 8), "z": normal(2, 8, 8, 8, seed=1), "u": codes(2, 8, 8, 8)}
CONSTANTS = {
    # Scales and zero points for whole tensors.
    "s": np.float32(0.0213),
    "t": np.float32(0.0731),
    "negative": np.float32(-0.0213),
    "p": np.uint8(120),
    "q": np.uint8(97),
    "signed": np.int8(-5),
    "wide": np.uint16(999),
    # Weights, and their scales for each channel or block.
    "m": codes(8, 8, dtype=np.int8, spread=20),
    "f": codes(8, 8, 3, 3, dtype=np.int8, spread=20),
    "b": codes(8, dtype=np.int16).astype(np.int32),
    "ws": scales(8, around=0.004),
    "bs": scales(8, around=1e-4),
    # Floats.
    "row": normal(8),
    "column": normal(8, 1),
    "planes": normal(8, 1, 1),
    "deep": normal(1, 1, 1, 1, 8),
    "low": np.float32(-0.5),
    "high": np.float32(0.7),
    "matrix": np.array([-1, 8]),
    "picks": np.array([3, 0]),
}


def kernels_for(body, outputs="y", constants=CONSTANTS):
    """Compares the optimised run with the plain one and with onnxruntime's."""
    inputs = "float[?,?,?,?] x, float[?,?,?,?] z, uint8[?,?,?,?] u"
    model = text_model(f"g ({inputs}) => ({outputs}) {{ {body} }}", 21)
    used = {name for node in model.graph.node for name in node.input} & constants.keys()
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(constants[name]), name) for name in sorted(used)
    )
    with cpu_session(model) as session, session.profile() as profile:
        actual = session.run(None, FEEDS)
    for expected in (run_cpu(model, FEEDS, optimize=False), run_onnxruntime(model, FEEDS)):
        for got, wanted in zip(actual, expected, strict=True):
            if got.dtype.kind in "iu":
                assert_nearly_same_codes(got, wanted)
            else:
                assert_same(got, wanted, 1e-4)
    return [event["args"]["kernel"] for event in profile.events if event.get("cat") == "Node"]


DYNAMIC = """a, scale, zero = DynamicQuantizeLinear (x)  sums = MatMulInteger (a, m, zero)
    real = Cast <to = 1> (sums)"""


@pytest.mark.parametrize(
    ("followers", "left"),
    [
        (
            "k = Mul (scale, ws) c = Mul (real, k) d = Add (row, c) e = Add (d, z) y = Tanh (e)",
            [],
        ),
        ("k = Mul (s, scale)  c = Mul (k, real)  y = Relu (c)", []),
        ("c = Mul (real, ws)  y = Add (c, column)", []),
        ("c = Mul (real, ws)  y = Add (c, deep)", []),
        ("c = Mul (real, ws)  d = Relu (c)  y = Add (d, row)", ["Add"]),
        ("c = Mul (real, ws)  d = Add (c, z)  y = Add (d, row)", ["Add"]),
        ("c = Mul (real, ws)  y = Add (c, c)", ["Add"]),
        ("c = Mul (real, ws)  y = Sub (row, c)", ["Sub"]),
        ("c = Add (real, row)  y = Mul (c, ws)", ["Mul"]),
        ("y = Mul (real, column)", ["Mul"]),
        ("y = Mul (real, deep)", ["Mul"]),
        ("y = Mul (real, real)", ["Mul"]),
        ("k = Mul (scale, column)  y = Mul (real, k)", ["Mul", "Mul"]),
    ],
)
def test_a_dynamically_quantized_layer(followers, left):
    kernels = kernels_for(f"{DYNAMIC} {followers}")
    assert sorted(kernels) == sorted(["DynamicQuantizeLinear", "IntegerMatMul", *left])


@pytest.mark.parametrize(("observed", "kept"), [("sums", "Cast"), ("real", "Mul"), ("k", "Mul")])
def test_a_value_that_is_an_output_is_not_fused_away(observed, kept):
    body = f"{DYNAMIC} k = Mul (scale, ws)  y = Mul (real, k)"
    assert kept in kernels_for(body, f"y, {observed}")


def test_zero_points_for_each_row_keep_the_product_in_integers():
    constants = CONSTANTS | {"rows": codes(2, 8, 8, 1)}
    body = "sums = MatMulInteger (u, m, rows)  y = Cast <to = 1> (sums)"
    model = text_model(f"g (uint8[2,8,8,8] u) => (y) {{ {body} }}")
    model.graph.initializer.extend(numpy_helper.from_array(constants[n], n) for n in ("m", "rows"))
    expected = (FEEDS["u"].astype(np.float32) - constants["rows"]) @ constants["m"]
    assert_same(run_cpu(model, {"u": FEEDS["u"]}), [expected])


def test_a_dynamically_quantized_convolution():
    body = """a, scale, zero = DynamicQuantizeLinear (x)  sums = ConvInteger (a, f, zero)
        real = Cast <to = 1> (sums)  k = Mul (scale, s)  c = Mul (real, k)  d = Add (c, planes)
        y = Relu (d)"""
    assert kernels_for(body) == ["DynamicQuantizeLinear", "Transpose", "IntegerConv", "Transpose"]


INPUT = "a = DequantizeLinear (u, s, p)"
FILTER = "w = DequantizeLinear <axis = 0> (f, ws)  bias = DequantizeLinear <axis = 0> (b, bs)"
MATRIX = "w = DequantizeLinear <axis = 1> (m, ws)"
CONV = "c = Conv <pads = [1, 1, 1, 1]> (a, w, bias)"


def test_a_residual_block_stays_in_bytes_and_channels_last():
    body = f"""{INPUT} {FILTER} {CONV} d = QuantizeLinear (c, t, q)  e = DequantizeLinear (d, t, q)
        g = Add (e, a)  h = Relu (g)  i = QuantizeLinear (h, t, q)  j = DequantizeLinear (i, t, q)
        k = MaxPool <kernel_shape = [2, 2]> (j)  y = QuantizeLinear (k, t, q)"""
    assert kernels_for(body) == ["Transpose", "IntegerConv", "MaxPool", "Transpose"]


@pytest.mark.parametrize(
    ("product", "terms", "sums_left"),
    [
        ("d = QuantizeLinear (c, t, q)  e = DequantizeLinear (d, t, q)", "a, e", 0),
        ("d = QuantizeLinear (c, t, signed)  e = DequantizeLinear (d, t, signed)", "e, a", 0),
        ("d = QuantizeLinear (c, t, q)  e = DequantizeLinear (d, t, q)", "e, e", 1),
        ("d = QuantizeLinear (c, t, q)  e = DequantizeLinear (d, s, q)", "e, a", 1),
        ("d = QuantizeLinear (c, t, q)  e = DequantizeLinear (d, t, p)", "e, a", 1),
        ("r = Relu (c)  d = QuantizeLinear (r, t, q)  e = DequantizeLinear (d, t, q)", "e, a", 1),
    ],
)
def test_a_product_takes_one_sum_of_its_bytes_as_they_were_meant(product, terms, sums_left):
    body = f"""{INPUT} {FILTER} {CONV} {product}
        g = Add ({terms})  h = QuantizeLinear (g, t, p)  i = DequantizeLinear (h, t, p)
        j = Add (i, a)  y = QuantizeLinear (j, t, q)"""
    assert kernels_for(body).count("QuantizedAdd") == sums_left + 1


@pytest.mark.parametrize(
    "ending",
    [
        "y = QuantizeLinear (c, t, q)",
        "y = QuantizeLinear (c, t, signed)",
        "y = QuantizeLinear (c, t)",
        "d = Relu (c)  y = QuantizeLinear (d, t, q)",
        "d = Clip (c, low, high)  y = QuantizeLinear (d, t, signed)",
        "d = Add (c, planes)  y = Sigmoid (d)",
    ],
)
@pytest.mark.parametrize(
    "weights", [FILTER, "w = DequantizeLinear (f, s, signed) bias = Neg (row)"]
)
def test_a_convolution_takes_its_ending(weights, ending):
    kernels = kernels_for(f"{INPUT} {weights} {CONV} {ending}")
    assert [kernel for kernel in kernels if kernel != "Add"] == [
        "Transpose",
        "IntegerConv",
        "Transpose",
    ]


@pytest.mark.parametrize(
    "body",
    [
        f"{INPUT} w = DequantizeLinear <axis = 1> (f, ws)  y = Conv (a, w)",
        f"a = DequantizeLinear <axis = 1> (u, ws) {FILTER}  y = Conv (a, w)",
        f"a = DequantizeLinear (u, negative, p) {FILTER}  y = Conv (a, w)",
        f"{INPUT} {FILTER} {CONV} y = QuantizeLinear (c, t, wide)",
        f"{INPUT} {FILTER} {CONV} y = QuantizeLinear <axis = 1> (c, ws)",
        f"{INPUT} {FILTER} {CONV} d = Relu (c)  y = QuantizeLinear (d, negative, q)",
        f"{FILTER} y = Conv (x, w, bias)",
        f"{INPUT} w = DequantizeLinear <axis = 0> (m, ws)  y = MatMul (a, w)",
        f"{INPUT} {MATRIX} y = MatMul (w, a)",
    ],
)
def test_what_the_integer_kernels_cannot_do_runs_in_float(body):
    kernels = kernels_for(body)
    assert {"Conv", "MatMul"} & set(kernels)
    assert kernels.count("DequantizeLinear") == (" (u, " in body)


@pytest.mark.parametrize(
    ("gemm", "axis", "in_integers"),
    [
        ("Gemm (a, w, row)", 1, True),
        ("Gemm <transB = 1> (a, w)", 0, True),
        ("MatMul (a, w)", 1, True),
        ("Gemm <transB = 1> (a, w)", 1, False),
        ("Gemm <alpha = 2.0> (a, w)", 1, False),
        ("Gemm <beta = 0.5> (a, w, row)", 1, False),
        ("Gemm (a, w, low)", 1, False),
    ],
)
def test_products_of_matrices(gemm, axis, in_integers):
    body = f"""flat = Reshape (u, matrix)  a = DequantizeLinear (flat, s, p)
        w = DequantizeLinear <axis = {axis}> (m, ws)  c = {gemm}  y = QuantizeLinear (c, t, q)"""
    assert ("IntegerMatMul" in kernels_for(body)) == in_integers


def test_values_inside_a_group_can_be_observed():
    body = f"{INPUT} {FILTER} {CONV} y = QuantizeLinear (c, t, q)"
    kernels = kernels_for(body, "y, a, c, w")
    assert "IntegerConv" in kernels
    assert "QuantizeLinear" in kernels


@pytest.mark.parametrize(
    ("operator", "parameters", "in_bytes"),
    [
        ("Transpose (a)", "s, p", True),
        ("Reshape (a, matrix)", "s, p", True),
        ("Gather <axis = 1> (a, picks)", "s, p", True),
        ("Concat <axis = 0> (a, a)", "s, p", True),
        ("Transpose (a)", "t, p", False),
        ("Transpose (a)", "s, q", False),
        ("Transpose (a)", "s, signed", False),
        ("Concat <axis = 0> (a, x)", "s, p", False),
        ("Add (a, x)", "t, q", False),
    ],
)
def test_codes_are_moved_only_if_they_keep_their_meaning(operator, parameters, in_bytes):
    kernels = kernels_for(f"{INPUT} c = {operator}  y = QuantizeLinear (c, {parameters})")
    assert ("QuantizeLinear" not in kernels) == in_bytes


@pytest.mark.parametrize("function", ["Sigmoid", "HardSwish", "LeakyRelu <alpha = 0.3>", "Relu"])
def test_a_function_of_bytes_is_a_table(function):
    body = f"""i = QuantizeLinear (x, s, signed)  a = DequantizeLinear (i, s, signed)
        c = {function} (a)  d = Clip (c, low, high)  y = QuantizeLinear (d, s, q)"""
    assert kernels_for(body)[-1] == "LookUpBytes"


def test_a_table_is_dequantized_after_gathering():
    body = f"{INPUT} y = Gather <axis = 1> (a, picks)"
    assert kernels_for(body) == ["Gather", "DequantizeLinear"]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("zeros", ["", ", zeros"])
@pytest.mark.parametrize(("block_size", "kernel"), [(16, "LowBitMatMul"), (24, "MatMul")])
def test_weights_in_blocks_stay_small(dtype, zeros, block_size, kernel):
    blocks = -(-64 // block_size)
    constants = {"codes": codes(64, 8).astype(dtype), "zeros": codes(blocks, 8).astype(dtype)}
    constants |= {"scale": scales(blocks, 8), "shape": np.array([-1, 64]), "row": normal(8)}
    body = f"""w = DequantizeLinear <axis = 0, block_size = {block_size}> (codes, scale{zeros})
        a = Reshape (x, shape)  c = MatMul (a, w)  d = Add (c, row)  r = Relu (d)
        other = MatMul (a, w)  y = Add (other, r)"""
    assert kernels_for(body, constants=constants) == [kernel, kernel]
