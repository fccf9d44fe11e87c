import numpy as np
import pytest
from qnn_testing import assert_agrees, model_of, normal, on_cpu, on_qnn, operations_of


def activation(name, dtype, low, high):
    limits = np.iinfo(dtype)
    scale = (high - low) / (limits.max - limits.min)
    return {f"{name}s": np.float32(scale), f"{name}z": dtype(round(limits.min - low / scale))}


def weights(shape, axis, input_scale):
    """A weight `w` with a scale for each channel, or one if `axis` is `None`, and its bias `b`."""
    real = normal(*shape, seed=3) / float(np.sqrt(np.prod(shape) / shape[axis or 0]))
    others = tuple(each for each in range(len(shape)) if each != axis)
    scales = np.abs(real).max(others, keepdims=True) / np.float32(127)
    codes, scales = np.rint(real / scales).astype(np.int8), scales.squeeze()
    bias = np.rint(normal(shape[axis or 0], seed=4) / 4 / (scales * input_scale)).astype(np.int32)
    return {"wq": codes, "ws": scales, "bq": bias, "bs": scales * input_scale}


def wrapped(body, axis=0):
    return f"""
        xq = QuantizeLinear(input, xs, xz)
        x = DequantizeLinear(xq, xs, xz)
        w = DequantizeLinear<axis = {axis or 0}>(wq, ws)
        b = DequantizeLinear<axis = 0>(bq, bs)
        {body}
        y = QuantizeLinear(r, ys, yz)
    """


def assert_within(model, feeds, steps):
    with on_qnn(model) as session:
        (result,) = session.run(None, feeds)
    (expected,) = on_cpu(model, feeds)
    assert result.dtype == expected.dtype
    assert np.ptp(expected.astype(int)) > 10 * steps
    np.testing.assert_allclose(result.astype(int), expected.astype(int), rtol=0, atol=steps)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
@pytest.mark.parametrize(
    ("body", "shape", "weight", "axis", "fused"),
    [
        ("r = Conv<pads = [1, 1, 1, 1]>(x, w, b)", (1, 8, 9, 9), (16, 8, 3, 3), 0, "Conv2d"),
        ("r = Conv(x, w, b)", (1, 8, 9, 9), (16, 8, 3, 3), None, "Conv2d"),
        ("r = Conv(x, w, b)", (1, 8, 19), (16, 8, 3), 0, "Conv2d"),
        ("r = Conv<group = 8>(x, w, b)", (1, 8, 9, 9), (8, 1, 3, 3), 0, "DepthWiseConv2d"),
        ("r = Gemm<transB = 1>(x, w, b)", (4, 64), (32, 64), 0, "FullyConnected"),
        ("r = MatMul(x, w)", (2, 4, 64), (64, 32), 1, "FullyConnected"),
        ("r = Add(x, x)", (4, 64), (1, 1), 0, "ElementWiseAdd"),
        ("r = Sigmoid(x)", (4, 64), (1, 1), 0, "Sigmoid"),
        ("r = MaxPool<kernel_shape = [2, 2]>(x)", (1, 8, 9, 9), (1, 1), 0, "PoolMax2d"),
    ],
)
def test_a_group_becomes_one_operation_on_codes(dtype, body, shape, weight, axis, fused):
    constants = activation("x", dtype, -3, 4) | activation("y", dtype, -4, 4)
    constants |= weights(weight, axis, constants["xs"])
    feeds = {"input": normal(*shape)}
    model = model_of(wrapped(body, axis), feeds, constants)
    # One step of 8 bits is 257 of 16, and HTP keeps about 10 bits of a 16-bit product.
    assert_within(model, feeds, 128 if dtype is np.uint16 else 2)
    assert set(operations_of(model)) - {"Transpose", "Reshape", "Convert"} == {"Quantize", fused}


@pytest.mark.parametrize(
    ("body", "shape", "weight", "axis"),
    [
        ("r = MatMul(x, w)", (4, 8), (8, 8), 0),
        ("r = MatMul(x, w)", (4, 4, 4), (4, 4, 4), 2),
        ("r = Gemm<transB = 1>(x, w)", (4, 8), (8, 8), 1),
        ("r = Conv(x, w)", (1, 4, 5, 5), (4, 4, 3, 3), 1),
        ("r = ConvTranspose(x, w)", (1, 4, 5, 5), (4, 4, 3, 3), 0),
    ],
)
def test_scales_that_htp_would_misplace_are_applied_in_floats(body, shape, weight, axis):
    constants = activation("x", np.uint8, -3, 4) | activation("y", np.uint8, -8, 8)
    constants |= weights(weight, axis, constants["xs"])
    constants["ws"] *= np.linspace(0.2, 2, weight[axis], dtype=np.float32)
    feeds = {"input": normal(*shape)}
    assert_within(model_of(wrapped(body, axis), feeds, constants), feeds, 2)


@pytest.mark.parametrize("is_one_scale", [False, True])
@pytest.mark.parametrize(
    ("body", "shape", "weight", "axis"),
    [
        ("r = Conv(x, w, b)", (1, 8, 9, 9), (16, 8, 3, 3), 0),
        ("r = ConvTranspose(x, w, b)", (1, 8, 9, 9), (8, 16, 3, 3), 1),
        ("r = Gemm<transB = 1>(x, w, b)", (4, 64), (32, 64), 0),
        ("r = Gemm(x, w, b)", (4, 64), (64, 32), 1),
    ],
)
def test_a_bias_with_scales_of_its_own_is_requantized(body, shape, weight, axis, is_one_scale):
    constants = activation("x", np.uint8, -3, 4) | activation("y", np.uint8, -6, 6)
    constants |= weights(weight, axis, constants["xs"])
    constants["bs"] = np.float32(0.002) if is_one_scale else 16 * constants["bs"]
    constants["bq"] = np.rint(normal(weight[axis]) / constants["bs"]).astype(np.int32)
    feeds = {"input": normal(*shape)}
    model = model_of(wrapped(body, axis), feeds, constants)
    assert_within(model, feeds, 2)
    assert "Dequantize" not in operations_of(model)


@pytest.mark.parametrize(("low", "in_floats"), [(0, False), (-2, True)])
def test_a_relu_is_dropped_only_where_quantizing_does_its_work(low, in_floats):
    constants = activation("x", np.uint8, -3, 4) | activation("y", np.uint8, low, 4)
    constants |= weights((16, 8, 3, 3), 0, constants["xs"])
    feeds = {"input": normal(1, 8, 9, 9)}
    model = model_of(wrapped("c = Conv(x, w, b) r = Relu(c)"), feeds, constants)
    assert_within(model, feeds, 2)
    assert ("Dequantize" in operations_of(model)) == in_floats


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16])
def test_codes_can_be_moved(dtype):
    body = """
        q = QuantizeLinear(input, xs, xz)
        t = Transpose(q)
        d = DequantizeLinear(t, xs, xz)
        y = QuantizeLinear(d, ys, yz)
    """
    constants = activation("x", dtype, -3, 4) | activation("y", dtype, -4, 5)
    feeds = {"input": normal(6, 16)}
    assert_within(model_of(body, feeds, constants), feeds, 32 if dtype is np.uint16 else 1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "reader", ["DequantizeLinear(q, ys, yz)", "DequantizeLinear(q, ys)", "Cast<to = 1>(q)"]
)
def test_codes_can_be_read_otherwise_than_they_were_written(dtype, reader):
    constants = activation("x", dtype, -3, 4) | activation("y", dtype, -1, 2)
    feeds = {"input": normal(6, 16)}
    body = f"q = QuantizeLinear(input, xs, xz) y = {reader}"
    assert_agrees(model_of(body, feeds, constants), feeds, 0.02)
