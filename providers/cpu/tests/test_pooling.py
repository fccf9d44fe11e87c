"""The pools against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node
from hypothesis import given, strategies as st

import epkit


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    kernel = [draw(st.integers(1, 4)) for _ in range(rank)]
    dilations = [draw(st.integers(1, 2)) for _ in range(rank)]
    sizes = [k * d + draw(st.integers(1, 8)) for k, d in zip(kernel, dilations, strict=True)]
    x = normal(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 8, 37, 70])), *sizes)
    return x, {
        "kernel_shape": kernel,
        "dilations": dilations,
        "strides": [draw(st.integers(1, 3)) for _ in range(rank)],
        "pads": [draw(st.integers(0, size // 2)) for size in kernel * 2],
        "ceil_mode": draw(st.booleans()),
    }


@examples(60)
@given(pools(), st.sampled_from([np.float32, np.float32, np.float64, np.int8]), st.integers(0, 2))
def test_max_pool(pool, dtype, indices):
    x, attributes = pool
    order = {"outputs": 2, "storage_order": indices - 1} if indices else {}
    check_node("MaxPool", (x * 20).astype(dtype), **attributes, **order)


@examples(60)
@given(pools(), st.booleans())
def test_average_pool(pool, count_include_pad):
    x, attributes = pool
    attributes["count_include_pad"] = count_include_pad
    if count_include_pad and attributes["ceil_mode"] and max(attributes["dilations"]) > 1:
        with pytest.raises(epkit.Error, match="disagree on the divisor"):
            run_node("AveragePool", x, **attributes)
    else:
        check_node("AveragePool", x, **attributes)


@examples(25)
@given(pools(), st.integers(1, 3))
def test_lp_pool(pool, p):
    x, attributes = pool
    check_node("LpPool", x, p=p, **attributes)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(("width", "stride"), [(3, 1), (3, 2), (5, 2), (6, 3)])
def test_every_axis_shorter_than_the_window(op, width, stride):
    for size in range(1, width):
        x, window = normal(2, 9, size), {"kernel_shape": [width], "strides": [stride]}
        if width - size < 2 * stride:
            check_node(op, x, **window)
        else:
            with pytest.raises(epkit.InvalidInput, match="does not fit an axis"):
                run_node(op, x, **window)


@pytest.mark.parametrize("channels", [1, 8, 37])
def test_a_nan_reaches_just_the_windows_that_hold_it(channels):
    x = normal(2, channels, 6, 14)
    x[normal(*x.shape, seed=1) > 1] = np.nan
    largest = x.reshape(2, channels, 3, 2, 7, 2).max(axis=(3, 5))
    assert_same(run_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), [largest])


def test_the_largest_of_negative_infinities_is_one():
    x = np.full((1, 3, 2), -np.inf, np.float32)
    assert_same(run_node("MaxPool", x, kernel_shape=[2]), [x[..., :1]])


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 40, 7, 7), (2, 2, 3, 4, 5), (0, 3, 2, 2)])
def test_global_pools(shape):
    x = normal(*shape)
    over = {"axis": tuple(range(2, x.ndim)), "keepdims": True}
    assert_same(run_node("GlobalAveragePool", x), [x.mean(**over)])
    assert_same(run_node("GlobalMaxPool", x), [x.max(**over)])
    assert_same(run_node("GlobalLpPool", x), [np.sqrt((x * x).sum(**over))])


def test_global_average_of_a_large_image_does_not_drift():
    (y,) = run_node("GlobalAveragePool", np.full((1, 2, 1000, 1000), 0.1, np.float32))
    np.testing.assert_allclose(y, 0.1, rtol=1e-5)


def test_max_unpool_inverts_max_pool_and_checks_indices():
    x, window = np.abs(normal(2, 3, 4, 6)), {"kernel_shape": [2, 2], "strides": [2, 2]}
    largest, indices = run_node("MaxPool", x, outputs=2, **window)
    expected = np.zeros_like(x)
    expected.flat[indices] = largest
    assert_same(run_node("MaxUnpool", largest, indices, **window), [expected])
    odd = np.abs(normal(2, 3, 5, 7))
    odd_largest, odd_indices = run_node("MaxPool", odd, outputs=2, **window)
    (restored,) = run_node("MaxUnpool", odd_largest, odd_indices, np.int64(odd.shape), **window)
    assert_same(restored.flat[odd_indices], odd_largest)
    with pytest.raises(epkit.Error, match="is outside"):
        run_node("MaxUnpool", largest, indices + x.size, **window)
