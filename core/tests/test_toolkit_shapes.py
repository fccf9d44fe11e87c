"""The toolkit's geometry and shape arithmetic, on the cases where ONNX is not what one expects."""

import numpy as np
import pytest

import epkit
from epkit.sdk import Node, toolkit


def node(op, **attributes):
    return Node("n", op, "", 21, (), (), attributes)


@pytest.mark.parametrize(
    ("attributes", "size", "width", "expected"),
    [
        ({"strides": [2], "pads": [1, 0]}, 7, 3, (3, 1, 0)),
        ({"strides": [2], "ceil_mode": 1}, 6, 3, (3, 0, 0)),
        ({"strides": [2], "pads": [1, 1], "ceil_mode": 1}, 5, 2, (3, 1, 1)),
        ({"auto_pad": "SAME_UPPER"}, 5, 2, (5, 0, 1)),
        ({"auto_pad": "SAME_LOWER", "dilations": [3]}, 5, 2, (5, 2, 1)),
        ({"auto_pad": "SAME_UPPER", "strides": [4]}, 8, 1, (2, 0, 0)),
    ],
)
def test_sliding_windows(attributes, size, width, expected):
    (window,) = toolkit.sliding_windows(attributes, [size], [width])
    assert (window.stops, window.before, window.after) == expected


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"strides": [2], "pads": [1, 0]}, (8, 1, 0)),
        ({"strides": [2], "output_padding": [1]}, (10, 0, -1)),
        ({"strides": [2], "output_shape": [6]}, (6, 2, 1)),
        ({"strides": [2], "auto_pad": "SAME_UPPER"}, (8, 0, 1)),
    ],
)
def test_transposed_windows(attributes, expected):
    (window,) = toolkit.transposed_windows(attributes, [4], [3])
    assert (window.size, window.before, window.after) == expected


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "expected"),
    [
        ("Div", {}, [[-7, 7], [2, -2]], [-3, -3]),
        ("Mod", {"fmod": 0}, [[-7, 7], [2, -2]], [1, -1]),
        ("Range", {}, [10, 3, -3], [10, 7, 4]),
        ("Slice", {}, [[5, 6, 7], [-9], [-9], [0], [-1]], [5]),
        ("Slice", {}, [[5, 6, 7], [-2], [2**63 - 1]], [6, 7]),
        ("Reshape", {}, [[[1, 2], [3, 4]], [0, 1, -1]], [[[1, 2]], [[3, 4]]]),
        ("Unsqueeze", {}, [3, [-1, 0]], [[3]]),
        ("ReduceProd", {"keepdims": 0}, [[2, 3, 4]], 24),
    ],
)
def test_shape_arithmetic(op, attributes, inputs, expected):
    assert toolkit.is_shape_arithmetic(node(op))
    result = toolkit.compute_shape_arithmetic(node(op, **attributes), list(map(np.array, inputs)))
    assert (result.dtype, result.tolist()) == (np.int64, expected)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: toolkit.sliding_windows({}, [2], [3]),
        lambda: toolkit.sliding_windows({"strides": [0]}, [2], [1]),
        lambda: toolkit.broadcast_shape((2, 3), (0,)),
        lambda: toolkit.normalized_axes([1, -1], 2),
        lambda: toolkit.reshaped(node("Reshape"), (2, 3), np.array([4, -1])),
        lambda: toolkit.range_length(0, 1, 0),
        lambda: toolkit.compute_shape_arithmetic(node("Gather", axis=0), [np.ones(1), np.array(1)]),
        lambda: toolkit.compute_shape_arithmetic(node("ConstantOfShape"), [np.array([2**40])]),
    ],
)
def test_what_does_not_fit_is_invalid_input(attempt):
    with pytest.raises(epkit.InvalidInput):
        attempt()
