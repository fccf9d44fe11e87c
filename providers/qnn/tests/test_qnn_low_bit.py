"""Weights of 2 and 4 bits stay that narrow."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from qnn_testing import SIMULATOR, assert_agrees, model_of, normal, operations_of

import epkit


def nbits(depth, columns, *, bits=4, block=32, zeros=False, bias=False, rows=(2, 3)):
    random, count = np.random.default_rng(0), -(-depth // block)
    constants = {
        "w": random.integers(0, 256, (columns, count, block * bits // 8), np.uint8),
        "s": normal(columns, count) / 50,  # Quantizers give negative scales too.
        "z": random.integers(0, 256, (columns, -(-count * bits // 8)), np.uint8),
        "b": normal(columns),
    }
    constants["s"][0, 0] = 0
    feeds = {"x": normal(*rows, depth)}
    sizes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}"
    rest = ", ".join(["z" if zeros else '""', '""', "b" if bias else '""'])
    model = model_of(f"y = com.microsoft.MatMulNBits<{sizes}>(x, w, s, {rest})", feeds, constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def dequantized(body, shape, scales, attributes, dtype=ml_dtypes.int4, zeros=False):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    constants = {
        "q": random.integers(limits.min, limits.max + 1, shape).astype(dtype),
        "s": random.uniform(0.01, 0.05, scales).astype(np.float32),
        "z": random.integers(limits.min, limits.max + 1, scales).astype(dtype),
        "b": normal(min(shape)),
    }
    feeds = {"x": normal(3, max(shape))}
    weights = f"w = DequantizeLinear<{attributes}>(q, s{', z' if zeros else ''})"
    return model_of(f"{weights} {body}", feeds, constants), feeds


@pytest.mark.parametrize(
    "case",
    [
        nbits(128, 40),
        nbits(96, 7, zeros=True, bias=True, rows=()),
        nbits(100, 32, block=16, zeros=True),
        nbits(256, 32, block=128, bits=2, zeros=True),
        dequantized("y = MatMul(x, w)", (128, 40), (4, 40), "axis = 0, block_size = 32"),
        dequantized(
            "y = MatMul(x, w)",
            (100, 40),
            (4, 40),
            "axis = 0, block_size = 32",
            ml_dtypes.uint4,
            True,
        ),
        dequantized("y = MatMul(x, w)", (4096, 40), (40,), "axis = 1", zeros=True),
        dequantized("y = MatMul(x, w)", (64, 40), (), "axis = 1", ml_dtypes.uint4),
        dequantized(
            "y = Gemm<transB = 1, alpha = 2.0, beta = 3.0>(x, w, b)",
            (40, 64),
            (40, 2),
            "axis = 1, block_size = 32",
        ),
    ],
)
def test_a_product_is_one_convolution(case):
    assert_agrees(*case, tolerance=0.005)
    assert "Conv2d" in operations_of(case[0])


def test_blocks_of_eight_bits_are_widened():
    model, feeds = nbits(128, 40, bits=8, zeros=True)
    assert_agrees(model, feeds, tolerance=0.005)
    assert "Conv2d" not in operations_of(model)


@pytest.mark.parametrize(
    "case",
    [
        lambda: nbits(2048, 1024, zeros=True),
        lambda: dequantized(
            "y = MatMul(x, w)", (2048, 1024), (64, 1024), "axis = 0, block_size = 32"
        ),
    ],
    ids=["MatMulNBits", "DequantizeLinear"],
)
def test_a_large_layer_of_any_length_takes_under_a_byte_for_each_weight(case, cache_dir):
    model, feeds = case()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_agrees(model, feeds, tolerance=0.005)
    stored = sum(path.stat().st_size for path in cache_dir.rglob("*") if path.is_file())
    assert 0.5 < stored / (2048 * 1024) < 0.8


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("body", "image", "shape"),
    [
        ("Conv(x, w)", (1, 64, 5, 5), (64, 64, 3, 3)),
        ("Gemm<transB = 1>(x, w)", (4, 576), (64, 576)),
    ],
)
def test_a_quantized_group_computes_on_integers(body, image, shape, dtype):
    top, feeds = np.iinfo(dtype).max, {"input": normal(*image)}
    constants = {
        "q": np.random.default_rng(0).integers(-8, 8, shape).astype(ml_dtypes.int4),
        "ws": np.linspace(0.002, 0.008, 64, dtype=np.float32),
        "s": np.float32(8 / top),
        "z": dtype(top // 2),
    }
    text = f"""xq = QuantizeLinear(input, s, z) x = DequantizeLinear(xq, s, z)
        w = DequantizeLinear<axis = 0>(q, ws) r = {body}
        yq = QuantizeLinear(r, s, z) y = DequantizeLinear(yq, s, z)"""
    model = model_of(text, feeds, constants)
    assert_agrees(model, feeds, tolerance=0.03)
    with epkit.InferenceSession(model, providers=[SIMULATOR], strict=True) as session:
        assert f"int{np.iinfo(dtype).bits}" in {each.precision for each in session.placement.nodes}
