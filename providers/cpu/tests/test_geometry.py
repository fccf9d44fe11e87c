"""The sizes that kernels compute at run time are those of the graph library's one definition."""

import random

import numpy as np
import pytest
from cpu_testing import cpu_session, node_model

import epkit
import epkit_toolkit as toolkit
from epkit.sdk import Node

AUTO_PADS = ("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def node_of(op, attributes, version=19):
    return Node("n", op, "", version, (), (), attributes)


def ones(*shape):
    return np.ones(shape, np.float32)


def random_window(rng):
    width = rng.randint(1, 4)
    attributes = {
        "auto_pad": rng.choice(AUTO_PADS),
        "kernel_shape": [width],
        "strides": [rng.randint(1, 3)],
        "dilations": [rng.randint(1, 2)],
    }
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [rng.randrange(width), rng.randrange(width)]
    return attributes


def taps(window):
    """A matrix with a row for each stop, and a 1 at each element that the window reads there."""
    matrix = np.zeros((window.stops, window.size), np.float32)
    for stop, tap in np.ndindex(window.stops, window.width):
        at = stop * window.stride + tap * window.dilation - window.before
        if 0 <= at < window.size:
            matrix[stop, at] = 1
    return matrix


def assert_agrees(session, feeds, define, *arguments):
    """The kernel gives what `define` does, or both reject the input."""
    try:
        expected = define(*arguments)
    except epkit.InvalidInput:
        with pytest.raises(epkit.InvalidInput):
            session.run(None, feeds)
    else:
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected, strict=True)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "LpPool"])
def test_windows(op, seed):
    """Sums of powers of two show which elements each window read."""
    rng = random.Random(seed)
    attributes = random_window(rng)
    kernel = attributes["kernel_shape"]
    if op == "LpPool":
        attributes |= {"p": 1, "ceil_mode": rng.randint(0, 1)}
    elif op == "ConvTranspose":
        attributes["output_padding"] = [rng.randrange(attributes["strides"][0])]

    def define(x):
        if op == "ConvTranspose":
            return x @ taps(*toolkit.transposed_windows(attributes, x.shape[2:], kernel))
        if op == "Conv":
            return x @ taps(*toolkit.sliding_windows(attributes, x.shape[2:], kernel)).T
        return x @ taps(*toolkit.pooling_windows(node_of(op, attributes), x.shape[2:])).T

    weights = [] if op == "LpPool" else [ones(1, 1, *kernel)]
    model, feeds = node_model(op, ones(1, 1, 1), *weights, **attributes)
    with cpu_session(model) as session:
        for size in range(1, 12):
            x = 2 ** np.arange(size, dtype=np.float32).reshape(1, 1, size)
            assert_agrees(session, feeds | {"x0": x}, define, x)


@pytest.mark.parametrize("op", ["Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice"])
def test_shape_arithmetic(op):
    rng = random.Random(0)
    operands = 4 if op == "Slice" else 1
    model, feeds = node_model(op, ones(1, 1), *[np.int64([0])] * operands)
    with cpu_session(model) as session:
        for _ in range(300):
            shape = rng.choices([1, 1, 2, 3, 4], k=2)
            x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
            length = 1 if op == "Slice" else rng.randint(1, 2)
            inputs = [x, *(np.int64(rng.choices(range(-5, 5), k=length)) for _ in range(operands))]
            given = dict(zip(feeds, inputs, strict=True))
            assert_agrees(session, given, toolkit.compute_shape_arithmetic, node_of(op, {}), inputs)


@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel", "align_corners"])
def test_resizing(transformation):
    rng = random.Random(0)
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": "floor"}

    def define(x, scales):
        (axis,) = toolkit.resized_axes(node_of("Resize", attributes), x.shape, None, scales)
        return x[axis.nearest()]

    model, _ = node_model("Resize", ones(1), None, ones(1), **attributes)
    with cpu_session(model) as session:
        for _ in range(200):
            x = np.arange(rng.randint(1, 30), dtype=np.float32)
            scales = np.float32([rng.randint(1, 30) / 10])
            assert_agrees(session, {"x0": x, "x2": scales}, define, x, scales)
