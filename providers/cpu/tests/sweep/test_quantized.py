"""Integer and low-bit kernels at real sizes.

The weights are unsigned, since onnxruntime's products with signed ones saturate without VNNI.
"""

import numpy as np
from sweep_testing import sweeps

PRODUCTS = 1 << 24
ELEMENTS = 1 << 19
MIDDLE = np.uint8(128)
STEP = np.float32(1 / 64)


@sweeps(PRODUCTS)
def test_integer_matmul(trial, m, k, n):
    batch = trial.pick((), (), (3,))
    trial.check(
        "y = MatMulInteger (a, b, zero, zero)",
        {"a": trial.codes(*batch, m, k)},
        {"b": trial.codes(*batch, k, n)},
        zero=MIDDLE,
    )


@sweeps(PRODUCTS)
def test_dynamically_quantized_matmul(trial, m, k, n):
    trial.check(
        "y = com.microsoft.DynamicQuantizeMatMul (a, b, scale, zero, bias)",
        {"a": trial.integers(256, m, k).astype(np.float32)},
        {"b": trial.codes(k, n)},
        scale=STEP,
        zero=MIDDLE,
        bias=trial.floats(n),
        tolerance=1e-2,  # A value may round the other way.
    )


@sweeps(PRODUCTS)
def test_quantized_matmul(trial, m, k, n):
    trial.check(
        "y = QLinearMatMul (a, step, zero, b, step, zero, coarse, zero)",
        {"a": trial.codes(m, k)},
        {"b": trial.codes(k, n)},
        step=STEP,
        zero=MIDDLE,
        coarse=np.float32(k**0.5 / 64),
        tolerance=1,
    )


@sweeps(PRODUCTS // 8)
def test_integer_convolution(trial, inputs, outputs, pixels):
    side, stride = trial.pick((1, 1), (3, 1), (3, 2))
    trial.check(
        f"y = ConvInteger <strides = {[stride] * 2}, pads = {[side // 2] * 4}> (x, w, zero, zero)",
        {"x": trial.codes(1, inputs, 4, -(-pixels // 4))},
        {"w": trial.codes(outputs, inputs, side, side)},
        zero=MIDDLE,
    )


@sweeps(ELEMENTS // 2)
def test_quantized_depthwise_convolution(trial, channels, pixels):
    trial.check(
        f"y = QLinearConv <group = {channels}, pads = [1, 1, 1, 1]>"
        "(x, step, zero, w, step, zero, coarse, zero)",
        {"x": trial.codes(1, channels, 4, -(-pixels // 4))},
        {"w": trial.codes(channels, 1, 3, 3)},
        step=STEP,
        zero=MIDDLE,
        coarse=4 * STEP,
        tolerance=1,
    )


@sweeps(PRODUCTS)
def test_low_bit_matmul(trial, m, k, n):
    bits, accuracy = trial.pick((4, 0), (4, 4), (8, 0))
    block = trial.pick(32, 128)
    blocks = -(-k // block)
    trial.check(
        f"y = com.microsoft.MatMulNBits <K = {k}, N = {n}, bits = {bits}, block_size = {block},"
        f"accuracy_level = {accuracy}> (x, w, scale)",
        {"x": trial.floats(trial.pick(m, m, 1), k)},
        {"w": trial.codes(n, blocks, block * bits // 8), "scale": trial.floats(n, blocks)},
        tolerance=2e-2 if accuracy else 1e-4,  # That level rounds x to bytes.
    )


@sweeps(1 << 19)
def test_quantized_lstm(trial, batch, inputs, hidden):
    """One step, since a state that rounds the other way would spread."""
    hidden = min(hidden, 1024 + hidden % 2)
    trial.check(
        f"y = com.microsoft.DynamicQuantizeLSTM <hidden_size = {hidden}>"
        '(x, w, r, "", "", "", "", "", step, zero, step, zero)',
        {"x": trial.integers(256, 1, batch, inputs).astype(np.float32) / 256},
        {"w": trial.codes(1, inputs, 4 * hidden), "r": trial.codes(1, hidden, 4 * hidden)},
        step=np.float32([inputs**-0.5 / 64]),
        zero=np.uint8([128]),
        tolerance=1e-2,
    )


@sweeps(ELEMENTS)
def test_quantizing(trial, rows, columns):
    axis = trial.pick(0, 1)
    length = (rows, columns)[axis]
    trial.check(
        f"y = QuantizeLinear <axis = {axis}> (x, steps, zeros);"
        "y1, scale, zero = DynamicQuantizeLinear (x)",
        {"x": trial.floats(rows, columns)},
        {"steps": np.full(length, STEP), "zeros": trial.codes(length)},
        tolerance=1,
    )


@sweeps(ELEMENTS)
def test_dequantizing(trial, rows, columns):
    blocks = -(-columns // 32)
    trial.check(
        "y = DequantizeLinear <axis = 0> (x, steps);"
        "y1 = DequantizeLinear <axis = 1, block_size = 32> (x, block_steps)",
        {"x": trial.codes(rows, columns)},
        {"steps": trial.floats(rows), "block_steps": trial.floats(rows, blocks)},
    )


@sweeps(ELEMENTS)
def test_quantized_global_average(trial, channels, pixels):
    trial.check(
        f"y = com.microsoft.QLinearGlobalAveragePool <channels_last = {trial.pick(0, 1)}>"
        "(x, step, zero, fine, zero)",
        {"x": trial.codes(2, channels, 1, pixels)},
        step=STEP,
        zero=MIDDLE,
        fine=STEP / 8,
        tolerance=1,
    )


@sweeps(ELEMENTS)
def test_quantized_elementwise(trial, rows, columns):
    trial.check(
        "y = com.microsoft.QLinearAdd (a, step, zero, b, step, zero, step, zero);"
        "y1 = com.microsoft.QLinearSigmoid (a, step, zero, step, zero)",
        {"a": trial.codes(rows, columns), "b": trial.codes(rows, columns)},
        step=STEP,
        zero=MIDDLE,
        tolerance=1,
    )
