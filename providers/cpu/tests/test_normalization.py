"""Softmax and the normalisations against oracles."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node, run_reference
from hypothesis import given, strategies as st

import epkit

SHAPES = st.lists(st.sampled_from([1, 2, 3, 8, 17, 33]), min_size=2, max_size=4)
FLOATS = st.sampled_from([np.float32, np.float32, np.float64])


def axes_of(shape):
    return st.integers(-len(shape), len(shape) - 1)


@examples(60)
@given(
    st.sampled_from(["Softmax", "LogSoftmax", "Hardmax"]),
    SHAPES,
    st.sampled_from([11, 13]),
    st.data(),
)
def test_softmax(op, shape, opset, data):
    check_node(op, normal(*shape) * 10, axis=data.draw(axes_of(shape)), opset=opset)


def test_softmax_of_extremes():
    x = np.float32([[-np.inf, 0, 0], [3e38, -3e38, 0], [np.nan, 0, 0], [-np.inf] * 3])
    expected = np.float32([[0, 0.5, 0.5], [1, 0, 0], [np.nan] * 3, [np.nan] * 3])
    assert_same(run_node("Softmax", x), [expected])


@examples(40)
@given(SHAPES, FLOATS, st.data())
def test_layer_normalization(shape, dtype, data):
    axis = data.draw(axes_of(shape))
    scale_shape = data.draw(st.sampled_from([shape[axis:], shape[-1:], [1], shape]))
    x, scale = normal(*shape, dtype=dtype), normal(*scale_shape, dtype=dtype, seed=1)
    bias = normal(*shape[axis:], dtype=dtype, seed=2)
    over = {"axis": tuple(range(axis % x.ndim, x.ndim)), "keepdims": True}
    mean, inverse = x.mean(**over), 1 / np.sqrt(x.var(**over) + 0.125)
    expected = [(x - mean) * inverse * scale + bias, np.float32(mean), np.float32(inverse)]
    options = {"axis": axis, "epsilon": 0.125}
    assert_same(run_node("LayerNormalization", x, scale, bias, outputs=3, **options), expected)
    root_mean_square = np.sqrt((x * x).mean(**over) + 0.125)
    actual = run_node("RMSNormalization", x, scale, opset=23, **options)
    assert_same(actual, [x / root_mean_square * scale])


def test_layer_normalization_survives_a_large_mean():
    x = normal(4, 300)
    (y,) = run_node("LayerNormalization", x + 1000, np.ones(300, np.float32))
    assert_same(y, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), 1e-3)


@examples(30)
@given(SHAPES, FLOATS, st.sampled_from([(), (1, 2, 3, 4)]), st.booleans())
def test_batch_normalization(shape, dtype, constant, training):
    parameters = [np.abs(normal(shape[1], dtype=dtype, seed=seed)) + 0.1 for seed in range(4)]
    mode = {"training_mode": 1, "outputs": 3} if training else {}
    options = {"constant": constant, "oracle": run_reference, "tolerance": 1e-4, **mode}
    check_node("BatchNormalization", normal(*shape, dtype=dtype), *parameters, **options)


@pytest.mark.parametrize("shape", [(2, 6, 5), (1, 12, 3, 17)])
def test_channel_normalizations(shape):
    x, scale, bias = normal(*shape), normal(shape[1], seed=1), normal(shape[1], seed=2)
    check_node("InstanceNormalization", x, scale, bias)
    check_node("GroupNormalization", x, scale, bias, num_groups=3, opset=21)


@pytest.mark.parametrize("size", [1, 3, 15])
def test_lrn(size):
    check_node("LRN", normal(2, 7, 3, 4), size=size, alpha=0.3, beta=0.6, bias=2.0)


@pytest.mark.parametrize(("p", "axis"), [(1, 0), (2, -1)])
def test_lp_normalization_leaves_zeros(p, axis):
    x = normal(4, 5)
    x[0], x[:, 0] = 0, 0
    check_node("LpNormalization", x, p=p, axis=axis)


def test_a_scale_of_the_wrong_size_is_an_error():
    with pytest.raises(epkit.Error, match="does not broadcast"):
        run_node("LayerNormalization", normal(2, 4), normal(3))
    with pytest.raises(epkit.Error, match="there are 4 channels"):
        run_node("InstanceNormalization", normal(2, 4, 3), normal(3), normal(3))
