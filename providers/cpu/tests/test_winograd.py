"""Winograd's method mixes the pixels of a tile, and no result may show it."""

import numpy as np
import pytest
from cpu_testing import graph_model, normal, run_cpu
from onnx import helper

# Tiles of 4 and of 2, shared out by blocks and by phases.
SIZES = [(16, 37), (64, 9), (260, 10)]


def convolve(x, w, pad, residual=None, dilation=1, **settings):
    axes = x.ndim - 2
    pads = list(pad) * 2 if isinstance(pad, tuple) else [pad] * 2 * axes
    window = {"pads": pads, "dilations": [dilation] * axes}
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"], **window)]
    if residual is None:
        return run_cpu(graph_model(nodes, {"x": x}, {"w": w}), {"x": x}, **settings)[0]
    # Relu's result is a temporary, which the convolution may write over.
    nodes += [helper.make_node("Relu", ["z"], ["r"]), helper.make_node("Add", ["y", "r"], ["sum"])]
    feeds = {"x": x, "z": residual}
    return run_cpu(graph_model(nodes, feeds, {"w": w}, outputs=["sum"]), feeds, **settings)[0]


def assert_as_direct(x, w, pad, residual=None, dilation=1):
    """Each result is held to the magnitudes in its own window."""
    actual = convolve(x, w, pad, residual, dilation)
    expected = convolve(x, w, pad, residual, dilation, optimize=False)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    room = 1e-4 * convolve(abs(x.astype(float)), abs(w.astype(float)), pad, dilation=dilation)
    assert np.all(abs(actual[finite] - expected[finite]) <= room[finite])


@pytest.mark.parametrize("outlier", [1e4, 1e9, -3.4e38, np.inf, np.nan])
@pytest.mark.parametrize(("channels", "side"), SIZES)
def test_an_outlier_changes_only_the_windows_that_hold_it(channels, side, outlier):
    x, w = normal(2, channels, side, side), normal(channels, channels, 3, 3) / 100
    for row, column in [(0, 0), (5, 6), (side - 1, 3)]:
        x[1, 3, row, column] = outlier
    assert_as_direct(x, w, 1, residual=normal(*x.shape, seed=1))


@pytest.mark.parametrize("pad", [0, 1, 2, 3])
@pytest.mark.parametrize("fill", [0, 1e-9, -9999, 1e20, np.nan])
def test_a_region_without_data_keeps_to_itself(fill, pad):
    x, w = normal(1, 16, 23, 30), normal(16, 16, 3, 3)
    x[:, :, 6:, 9:] = fill
    assert_as_direct(x, w, pad)


@pytest.mark.parametrize(("pixels", "weights"), [(1e37, 1e-3), (1e3, 1e33), (1e-3, 3e37)])
def test_the_transforms_overflow_nothing_that_is_finite(pixels, weights):
    x, w = normal(1, 16, 8, 8) * np.float32(pixels), normal(16, 16, 3, 3) * np.float32(weights)
    assert np.isfinite(convolve(x, w, 1)).all()
    assert_as_direct(x, w, 1)


def test_an_infinite_weight_gives_infinities_and_no_nan():
    x, w = abs(normal(1, 16, 8, 8)) + 1, normal(16, 16, 3, 3)
    w[2, 0, 1, 1] = np.inf
    assert np.isposinf(convolve(x, w, 1)[0, 2]).all()
    assert_as_direct(x, w, 1)


def test_even_images_keep_the_faster_method():
    x, w = normal(1, 16, 8, 8), normal(16, 16, 3, 3)
    assert not np.array_equal(convolve(x, w, 1), convolve(x, w, 1, optimize=False))


@pytest.mark.parametrize("outlier", [1e4, -3.4e38, np.inf, np.nan])
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (5, 1), (7, 3), (11, 5)])
def test_an_outlier_in_a_line_changes_only_the_windows_that_hold_it(taps, dilation, outlier):
    x, w = normal(2, 32, 301), normal(32, 32, taps) / 100
    x[1, 3, [0, 77, 150, 151, 300]] = outlier
    assert_as_direct(x, w, taps // 2 * dilation, normal(*x.shape, seed=1), dilation)


@pytest.mark.parametrize("pad", [0, 2, 9])
@pytest.mark.parametrize("fill", [0, 1e-9, 1e20])
@pytest.mark.parametrize("kernel", [(1, 3), (4, 4), (5, 5), (2, 11)])
def test_a_region_without_data_keeps_to_itself_along_lines(kernel, fill, pad):
    x, w = normal(1, 32, 13, 50), normal(32, 32, *kernel)
    x[:, :, 6:, 9:31] = fill
    assert_as_direct(x, w, pad)


def test_the_transforms_of_lines_overflow_nothing_that_is_finite():
    x, w = normal(1, 32, 200) * np.float32(1e3), normal(32, 32, 5) * np.float32(1e33)
    assert np.isfinite(convolve(x, w, 2)).all()
    assert_as_direct(x, w, 2)


@pytest.mark.parametrize("dilation", [1, 2, 7])
@pytest.mark.parametrize("taps", [3, 4, 5, 9])
def test_even_lines_keep_the_faster_method(taps, dilation):
    x, w = normal(2, 32, 333), normal(48, 32, taps) / 10
    y = convolve(x, w, 3, dilation=dilation)
    assert np.mean(y != convolve(x, w, 3, dilation=dilation, optimize=False)) > 0.5
    np.testing.assert_array_equal(y, convolve(x, w, 3, dilation=dilation, threads=1))
    assert_as_direct(x, w, 3, dilation=dilation)


def share_by_winograd(x, w, pad, dilation=1):
    """The share of the results that are rounded otherwise than by the direct method, per pixel."""
    direct = convolve(x, w, pad, dilation=dilation, optimize=False)
    return np.mean(convolve(x, w, pad, dilation=dilation) != direct, axis=(0, 1))


@pytest.mark.parametrize("length", [101, 102, 103])
def test_a_short_last_tile_keeps_the_faster_method(length):
    x, w = normal(2, 32, length), normal(48, 32, 7) / 10
    assert share_by_winograd(x, w, 3).min() > 0.3


@pytest.mark.parametrize("back", range(1, 9))
@pytest.mark.parametrize("length", [101, 102, 103])
@pytest.mark.parametrize(("taps", "pad"), [(3, 0), (3, 1), (4, 2), (7, 3), (3, 4)])
def test_an_outlier_near_a_short_tile_changes_only_its_windows(taps, pad, length, back):
    x, w = normal(1, 32, length), normal(32, 32, taps) / 100
    x[0, 3, -back] = 1e9
    assert_as_direct(x, w, pad)


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize(("height", "width"), [(200, 1), (35, 17), (36, 40)])
@pytest.mark.parametrize("taps", [3, 4, 7])
def test_a_column_has_the_faster_method_and_keeps_outliers_apart(taps, height, width, dilation):
    x, w = normal(2, 33, height, width), normal(47, 33, taps, 1) / 10
    pad = (taps // 2 * dilation, 0)
    assert share_by_winograd(x, w, pad, dilation).mean() > 0.5
    x[1, 3, 0, -1], x[0, 5, -1, 0], x[1, 0, 9, width // 2] = np.nan, 1e9, -np.inf
    assert_as_direct(x, w, pad, dilation=dilation)


@pytest.mark.parametrize(
    "window",
    [
        {"pads": [2, 1, 2, 0]},
        {"pads": [0, 0, 5, 0]},
        {"strides": [2, 1]},
        {"strides": [1, 2]},
        {"auto_pad": "SAME_LOWER", "dilations": [1, 4]},
    ],
    ids=str,
)
@pytest.mark.parametrize("image", [(5, 1), (6, 50), (120, 2)], ids=str)
def test_a_column_is_right_with_any_window(image, window):
    x, w = normal(2, 32, *image), normal(32, 32, 4, 1) / 10
    model = graph_model([helper.make_node("Conv", ["x", "w"], ["y"], **window)], {"x": x}, {"w": w})
    [actual], [direct] = (run_cpu(model, {"x": x}, optimize=each) for each in (True, False))
    np.testing.assert_allclose(actual, direct, atol=2e-5)


@pytest.mark.parametrize(("layers", "is_used"), [(1, True), (3, False)])
def test_large_lines_get_the_method_only_where_they_are_few(layers, is_used):
    x = normal(1, 256, 200)
    weights = {f"w{n}": normal(400, 256, 5, seed=n) / 30 for n in range(layers)}
    outputs = [f"y{n}" for n in range(layers)]
    nodes = [helper.make_node("Conv", ["x", f"w{n}"], [f"y{n}"]) for n in range(layers)]
    model = graph_model(nodes, {"x": x}, weights, outputs=outputs)
    actual, direct = (run_cpu(model, {"x": x}, optimize=each) for each in (True, False))
    np.testing.assert_allclose(actual, direct, atol=5e-5)
    assert np.array_equal(actual, direct) != is_used
