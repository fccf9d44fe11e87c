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


def test_the_extra_window_of_ceil_mode_overhangs_the_padding():
    (window,) = toolkit.sliding_windows({"strides": [2], "ceil_mode": 1}, [6], [3])
    assert (window.after, window.overhang) == (0, 1)


def test_orders_of_axes():
    last = toolkit.channels_last(4)
    assert toolkit.permuted((8, 3, 20, 30), last) == (8, 20, 30, 3)
    assert toolkit.inverse_order(last) == toolkit.channels_first(4)


def test_pads_and_reductions_name_their_axes():
    assert toolkit.pad_margins(3, np.array([1, -2]), np.array([-1])) == [(0, 0), (0, 0), (1, -2)]
    assert toolkit.reduced_axes(node("ReduceSum"), 2) == [0, 1]
    assert toolkit.reduced_axes(node("ReduceSum", noop_with_empty_axes=1), 2) == []


def test_resizing():
    linear = node("Resize", mode="linear", coordinate_transformation_mode="half_pixel", axes=[1])
    batch, doubled = toolkit.resized_axes(linear, (3, 2), sizes=np.array([4]))
    indices, weights = doubled.taps()
    assert batch.is_unchanged
    assert (np.array([0, 8])[indices] * weights).sum(axis=0).tolist() == [0, 2, 6, 8]

    # Before opset 11 there is no `nearest_mode`, and shrinking rounds up.
    (shrunk,) = toolkit.resized_axes(node("Resize", mode="nearest"), (5,), scales=np.array([0.6]))
    assert shrunk.nearest().tolist() == [0, 2, 4]


def test_an_operator_table_refuses_what_it_was_not_written_for():
    table = toolkit.OperatorTable("json", newest={"": 20})
    table.add(["Abs"], abs)
    assert table.find(Node("n", "Abs", "", 13, (), (), {})) is abs
    assert table.find(node("Abs")) == "version 21 of Abs is newer than this provider"
    assert table.find(node("Neg")) == "no kernel for Neg"
    with pytest.raises(RuntimeError, match="Abs has two lowerings"):
        table.add(["Abs"], abs)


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
        lambda: toolkit.pad_margins(2, np.array([1, 1])),
        lambda: toolkit.resized_axes(node("Resize"), (0,), sizes=np.array([2])),
        lambda: toolkit.resized_axes(node("Resize", mode="sinc"), (1,), sizes=np.array([2])),
        lambda: toolkit.compute_shape_arithmetic(node("Gather", axis=0), [np.ones(1), np.array(1)]),
        lambda: toolkit.compute_shape_arithmetic(node("ConstantOfShape"), [np.array([2**40])]),
    ],
)
def test_what_does_not_fit_is_invalid_input(attempt):
    with pytest.raises(epkit.InvalidInput):
        attempt()
