import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node, run_reference
from hypothesis import given, strategies as st
from tensor_strategies import MOVABLE, NUMBERS, axes, filled, ints, shapes, tensors

import epkit

INDEX_TYPES = st.sampled_from([np.int64, np.int32])
REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def indices_into(sizes, shape, dtype=np.int64):
    sizes = np.asarray(sizes)
    return np.asarray(np.random.default_rng(0).integers(-sizes, sizes, shape)).astype(dtype)


def like(x, shape):
    return filled(shape, object if x.dtype.hasobject else x.dtype.type, seed=1)


@examples(80)
@given(tensors(min_rank=1, min_size=1), shapes(max_rank=2), INDEX_TYPES, st.data())
def test_gather(x, shape, dtype, data):
    axis = data.draw(axes(x.ndim))
    indices = indices_into(x.shape[axis], shape, dtype)
    expected = np.asarray(np.take(x, indices, axis), x.dtype)
    assert_same(run_node("Gather", x, indices, axis=axis), [expected])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_across_threads(axis):
    x, indices = normal(31, 50, 47), indices_into(31, (7, 19))
    assert_same(run_node("Gather", x, indices, axis=axis), [np.take(x, indices, axis)], 0)


@st.composite
def element_indexing(draw, dtypes):
    """A tensor, indices along one of its axes, and the same as a numpy index."""
    x = draw(tensors(dtypes, min_rank=1, min_size=1))
    axis = draw(axes(x.ndim))
    shape = [draw(st.integers(1, size)) for size in x.shape]
    shape[axis] = draw(st.integers(0, 6))
    indices = indices_into(x.shape[axis], shape, draw(INDEX_TYPES))
    coordinates = list(np.indices(shape))
    coordinates[axis] = indices
    return x, indices, axis, tuple(coordinates)


@examples(60)
@given(element_indexing(MOVABLE))
def test_gather_and_scatter_elements(case):
    x, indices, axis, index = case
    assert_same(run_node("GatherElements", x, indices, axis=axis), [x[index]])
    updates, expected = like(x, indices.shape), x.copy()
    expected[index] = updates
    assert_same(run_node("ScatterElements", x, indices, updates, axis=axis), [expected])


@examples(60)
@given(element_indexing([np.float32, np.float64, np.int8, np.uint64, np.bool_]), st.data())
def test_scatter_elements_reduces(case, data):
    x, indices, axis, index = case
    reduction = data.draw(st.sampled_from(list(REDUCTIONS)))
    updates, expected = like(x, indices.shape), x.copy()
    REDUCTIONS[reduction].at(expected, index, updates)
    y = run_node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)
    assert_same(y, [expected])


def test_a_scattered_mean_neither_overflows_nor_rounds_up():
    top = 2**63 - 1
    inputs = ints(top, -2, 5), ints(0, 0, 1), ints(top, top, -1)
    y = run_node("ScatterElements", *inputs, reduction="mean", opset=29)
    assert_same(y, [ints(top, -2, 5)])


@examples(60)
@given(tensors(min_rank=1, min_size=1), shapes(max_rank=2), INDEX_TYPES, st.data())
def test_gather_nd(x, shape, dtype, data):
    batch = data.draw(st.integers(0, x.ndim - 1))
    width = data.draw(st.integers(1, x.ndim - batch))
    leading = (*x.shape[:batch], *shape)
    indices = indices_into(x.shape[batch : batch + width], (*leading, width), dtype)
    index = (*np.indices(leading)[:batch], *np.moveaxis(indices, -1, 0))
    expected = np.asarray(x[index], x.dtype)
    assert_same(run_node("GatherND", x, indices, batch_dims=batch, opset=29), [expected])


@examples(80)
@given(tensors(NUMBERS, min_rank=1, min_size=1), shapes(max_rank=2), st.data())
def test_scatter_nd(x, shape, data):
    width = data.draw(st.integers(1, x.ndim))
    reduction = data.draw(st.sampled_from(["none", "add", "max", "min", "mean"]))
    indices = indices_into(x.shape[:width], (*shape, width))
    updates = like(x, (*shape, *x.shape[width:]))
    options = {"reduction": reduction, "opset": 29, "oracle": run_reference, "tolerance": 1e-3}
    check_node("ScatterND", x, indices, updates, **options)


@pytest.mark.parametrize(("mode", "starts"), [("linear", (0, 2)), ("circular", (4, 13))])
@pytest.mark.parametrize("axis", [1, -2, 3])
def test_tensor_scatter(mode, starts, axis):
    cache = normal(2, 5, 5, 5)
    update = np.take(normal(2, 5, 5, 5, seed=1), range(3), axis)
    expected = cache.copy()
    for batch, start in enumerate(starts):
        steps = (start + np.arange(3)) % 5
        np.moveaxis(expected, axis, 1)[batch, steps] = np.moveaxis(update, axis, 1)[batch]
    y = run_node("TensorScatter", cache, update, ints(*starts), mode=mode, axis=axis, opset=24)
    assert_same(y, [expected], 0)
    assert_same(cache, normal(2, 5, 5, 5), 0)


@examples(50)
@given(tensors(min_rank=1), st.data())
def test_compress(x, data):
    axis = data.draw(st.none() | axes(x.ndim))
    size = x.size if axis is None else x.shape[axis]
    condition = filled((data.draw(st.integers(0, size)),), np.bool_)
    assert_same(run_node("Compress", x, condition, axis=axis), [np.compress(condition, x, axis)])


@examples(40)
@given(tensors([*NUMBERS, np.bool_]))
def test_non_zero(x):
    assert_same(run_node("NonZero", x), [np.argwhere(x).T.astype(np.int64)])


def test_non_zero_of_strings():
    assert_same(run_node("NonZero", np.array(["0", "", "a"], object)), [ints(0, 2)[None]])


@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(time_axis):
    options = {"time_axis": time_axis, "batch_axis": 1 - time_axis}
    check_node("ReverseSequence", normal(4, 4, 3), ints(4, 0, 1, 3), **options)


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [
        ("Gather", [normal(3), ints(3)], "index 3 is out of range for size 3"),
        ("Gather", [normal(3), ints(0, -4)], "index -4 is out of range"),
        ("Gather", [normal(0, 2), ints(0, 0)], "out of range for size 0"),
        ("GatherElements", [normal(2, 2), np.zeros((2, 3), np.int64)], "do not fit"),
        ("GatherND", [normal(2, 2), ints(0, 0, 0)], "do not fit"),
        ("GatherND", [normal(2, 2), ints(0, 2)], "index 2 is out of range"),
        ("ScatterElements", [normal(3), ints(0, 1), normal(1)], r"updates of shape \[2\]"),
        ("ScatterND", [normal(3), ints(-9)[None], normal(1)], "index -9 is out of range"),
        ("TensorScatter", [normal(1, 4, 2), normal(1, 2, 2), ints(3)], "cannot write 2 steps at 3"),
        ("Compress", [normal(2), np.ones(3, bool)], "index 2 is out of range"),
        ("ReverseSequence", [normal(2, 1), ints(3)], "length of 3"),
    ],
)
def test_bad_input_is_named(op, inputs, cause):
    with pytest.raises(epkit.InvalidInput, match=cause):
        run_node(op, *inputs, opset=24)
