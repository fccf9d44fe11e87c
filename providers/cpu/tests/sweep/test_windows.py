"""Convolution, pooling and sampling at real sizes."""

import numpy as np
from sweep_testing import sweeps

PRODUCTS = 1 << 22
ELEMENTS = 1 << 18


def image(trial, channels, pixels):
    """About so many pixels, in a strip or a square."""
    height = trial.pick(1, 4, round(pixels**0.5))
    return trial.floats(trial.pick(1, 2), channels, height, -(-pixels // height))


def window(side, stride):
    return f"kernel_shape = {[side] * 2}, strides = {[stride] * 2}, pads = {[side // 2] * 4}"


@sweeps(4 * PRODUCTS)
def test_pointwise_convolution(trial, inputs, outputs, pixels):
    trial.check(
        f"c = Conv <{window(1, trial.pick(1, 1, 2))}> (x, w, b); y = Relu (c)",
        {"x": image(trial, inputs, pixels)},
        {"w": trial.floats(outputs, inputs, 1, 1), "b": trial.floats(outputs)},
    )


@sweeps(PRODUCTS)
def test_dense_convolution(trial, inputs, outputs, pixels):
    """With a stride of 1 and constant weights, this is Winograd's method."""
    trial.check(
        f"y = Conv <{window(3, trial.pick(1, 1, 2))}> (x, w, b)",
        {"x": image(trial, inputs, pixels)},
        {"w": trial.floats(outputs, inputs, 3, 3), "b": trial.floats(outputs)},
    )


@sweeps(PRODUCTS)
def test_convolution_of_uneven_images(trial, inputs, outputs, pixels):
    """Some of Winograd's tiles go to the direct method."""
    x = image(trial, inputs, pixels)
    x *= trial.integers(30, len(x), 1, *x.shape[2:]) > 0
    w = trial.floats(outputs, inputs, 3, 3)
    trial.check(f"y = Conv <{window(3, 1)}> (x, w)", {"x": x}, w=w)


@sweeps(PRODUCTS)
def test_convolution_along_one_axis(trial, inputs, outputs, length):
    stride, gap = trial.pick((1, 1), (1, 3), (2, 1))
    trial.check(
        f"y = Conv <strides = [{stride}], dilations = [{gap}], pads = [{gap}, {gap}]> (x, w)",
        {"x": trial.floats(trial.pick(1, 2), inputs, length)},
        {"w": trial.floats(outputs, inputs, 3)},
    )


@sweeps(2 * PRODUCTS)
def test_convolution_with_long_lines(trial, channels, length):
    """With constant weights of a moderate size, this is Winograd's method along the last axis."""
    lines, taps, gap = trial.pick((1, 5, 1), (1, 7, 3), (1, 11, 5), (5, 5, 1))
    inputs, outputs, pad = 32 + channels // 32, trial.pick(32, 48), taps // 2 * gap
    trial.check(
        f"y = Conv <strides = [2, 1], dilations = [1, {gap}], pads = {[2, pad] * 2}> (x, w, b)",
        {"x": trial.floats(trial.pick(1, 2), inputs, 2, length)},
        w=trial.floats(outputs, inputs, lines, taps),
        b=trial.floats(outputs),
    )


@sweeps(2 * PRODUCTS)
def test_convolution_down_columns(trial, channels, height):
    """The same for a kernel of one column."""
    taps, gap, width = trial.pick((3, 1, 1), (5, 1, 1), (7, 1, 3), (3, 4, 2))
    inputs, outputs, pad = 32 + channels // 32, trial.pick(32, 48), taps // 2 * gap
    trial.check(
        f"y = Conv <dilations = [{gap}, 1], pads = {[pad, 0] * 2}> (x, w, b)",
        {"x": trial.floats(trial.pick(1, 2), inputs, height, width)},
        w=trial.floats(outputs, inputs, taps, 1),
        b=trial.floats(outputs),
    )


@sweeps(PRODUCTS // 16)
def test_convolution_in_groups(trial, inputs, outputs, pixels):
    groups, side = trial.pick(2, 8), trial.pick(1, 3)
    trial.check(
        f"y = Conv <group = {groups}, {window(side, trial.pick(1, 2))}> (x, w)",
        {"x": image(trial, groups * inputs, pixels)},
        {"w": trial.floats(groups * outputs, inputs, side, side)},
    )


@sweeps(ELEMENTS)
def test_depthwise_convolution(trial, channels, pixels):
    side = trial.pick(3, 5, 7)
    trial.check(
        f"y = Conv <group = {channels}, {window(side, trial.pick(1, 2))}> (x, w)",
        {"x": image(trial, channels, pixels)},
        {"w": trial.floats(channels, 1, side, side)},
    )


@sweeps(2 * PRODUCTS)
def test_separable_block(trial, narrow, wide, pixels):
    trial.check(
        f"e = Conv (x, expand); d = Conv <group = {wide}, {window(3, trial.pick(1, 2))}> (e, w);"
        "r = Relu (d); y = Conv (r, project)",
        {"x": trial.floats(1, narrow, 24, -(-pixels // 24))},
        expand=trial.floats(wide, narrow, 1, 1),
        w=trial.floats(wide, 1, 3, 3),
        project=trial.floats(narrow, wide, 1, 1),
    )


@sweeps(PRODUCTS // 4)
def test_block_with_a_gate(trial, wide, pixels):
    """As in EfficientNet."""
    side = trial.pick(3, 5)
    place = window(side, trial.pick(1, 2))
    trial.check(
        f"e = Conv (x, expand); d = Conv <group = {wide}, {place}> (e, w); s = Sigmoid (d);"
        "a = Mul (d, s); m = GlobalAveragePool (a); g = Sigmoid (m); y = Mul (g, a);"
        "y1 = ReduceMean (a, axes)",
        {"x": trial.floats(1, 16, 24, -(-pixels // 24))},
        expand=trial.floats(wide, 16, 1, 1),
        w=trial.floats(wide, 1, side, side),
        axes=np.int64([2, 3]),
    )


@sweeps(PRODUCTS // 2)
def test_transposed_convolution(trial, inputs, outputs, pixels):
    side, stride = trial.pick((2, 2), (3, 2), (3, 1))
    trial.check(
        f"y = ConvTranspose <strides = {[stride] * 2}> (x, w, b)",
        {"x": image(trial, inputs, pixels)},
        {"w": trial.floats(inputs, outputs, side, side), "b": trial.floats(outputs)},
    )


@sweeps(PRODUCTS // 4)
def test_deformable_convolution(trial, inputs, outputs, pixels):
    x = image(trial, inputs, pixels)
    trial.check(
        f"y = DeformConv <{window(3, 1)}> (x, w, offsets)",
        {"x": x, "offsets": trial.floats(len(x), 18, *x.shape[2:])},
        {"w": trial.floats(outputs, inputs, 3, 3)},
        tolerance=1e-3,
    )


@sweeps(ELEMENTS)
def test_pooling(trial, channels, pixels):
    place = window(3, trial.pick(1, 2))
    trial.check(
        f"y = MaxPool <{place}> (x); y1 = AveragePool <{place}> (x); y2 = LpPool <{place}> (x);"
        f"y3 = GlobalMaxPool (x); y4 = GlobalAveragePool (x); y5, y6 = MaxPool <{place}> (x)",
        {"x": image(trial, channels, pixels)},
    )


@sweeps(ELEMENTS)
def test_normalization_of_images(trial, channels, pixels):
    trial.check(
        "y = InstanceNormalization (x, scale, bias); y1 = LRN <size = 5> (x);"
        "y2 = BatchNormalization (x, scale, bias, bias, scale);"
        "y3 = GroupNormalization <num_groups = 1> (x, scale, bias)",
        {"x": image(trial, channels, max(pixels, 8))},
        {"scale": abs(trial.floats(channels)) + 1, "bias": trial.floats(channels)},
    )


@sweeps(ELEMENTS // 2)
def test_resize(trial, channels, pixels):
    trial.check(
        f'y = Resize <mode = "{trial.pick("nearest", "linear", "cubic")}"> (x, "", scales)',
        {"x": image(trial, channels, pixels)},
        scales=np.float32([1, 1, 2, 2]),
    )


@sweeps(ELEMENTS // 2)
def test_grid_sample(trial, channels, points):
    trial.check(
        f'y = GridSample <mode = "{trial.pick("linear", "cubic")}"> (x, grid)',
        {"x": trial.floats(2, channels, 8, 16), "grid": trial.floats(2, 1, points, 2, scale=0.5)},
    )


@sweeps(ELEMENTS // 8)
def test_roi_align(trial, channels, regions):
    corners = np.sort(trial.integers(64, regions, 2, 2), axis=1).reshape(regions, 4)
    trial.check(
        "y = RoiAlign <output_height = 2, output_width = 2, sampling_ratio = 2> (x, boxes, images)",
        {
            "x": trial.floats(2, channels, 16, 16),
            "boxes": corners.astype(np.float32) / 4,
            "images": trial.integers(2, regions),
        },
        opset=16,
    )


@sweeps(ELEMENTS // 8)
def test_non_max_suppression(trial, classes, boxes):
    trial.check(
        "y = NonMaxSuppression (boxes, scores, limit, overlap)",
        {"boxes": trial.floats(1, boxes, 4), "scores": trial.floats(1, classes, boxes)},
        limit=np.int64([trial.pick(8, boxes)]),
        overlap=np.float32([0.5]),
    )
