import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, node_model, normal, run_cpu, run_node
from hypothesis import given, strategies as st
from tensor_strategies import NUMBERS, axes, axis_lists, filled, ints, tensors

import epkit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": lambda x, **how: np.max(x, initial=-np.inf, **how),
    "ReduceMin": lambda x, **how: np.min(x, initial=np.inf, **how),
    "ReduceL1": lambda x, **how: np.sum(abs(x), **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceLogSum": lambda x, **how: np.log(np.sum(x, **how)),
    "ReduceLogSumExp": lambda x, **how: np.log(np.sum(np.exp(x), **how)),
}


def expected_of(op, x, axis, keepdims=True):
    return np.asarray(REDUCTIONS[op](x.astype(np.float64), axis=axis, keepdims=keepdims))


@examples(200)
@given(
    st.sampled_from(list(REDUCTIONS)),
    tensors([np.float32, np.float64], max_rank=5),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_reductions_over_any_axes(op, x, keepdims, noop, data):
    chosen = data.draw(axis_lists(x.ndim))
    x = np.asarray(x / 8)
    expected = expected_of(op, x, tuple(chosen) if chosen or noop else None, keepdims)
    y = run_node(op, x, ints(*chosen), keepdims=int(keepdims), noop_with_empty_axes=int(noop))
    assert_same(y, [expected.astype(x.dtype)])


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2"])
@pytest.mark.parametrize("chosen", [(0,), (1,), (2,), (0, 2), (1, 2)])
def test_large_reductions(op, chosen):
    x = normal(3, 67, 531)
    assert_same(run_node(op, x, ints(*chosen)), [expected_of(op, x, chosen).astype(np.float32)])


@pytest.mark.parametrize(("shape", "axis"), [((2**22,), 0), ((2**21, 2), 0), ((2, 2**21), 1)])
def test_long_sums_do_not_drift_or_depend_on_threads(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    model, feeds = node_model("ReduceSum", x, ints(axis))
    alone = run_cpu(model, feeds, threads=1)
    assert_same(alone, [expected_of("ReduceSum", x, axis).astype(np.float32)], 5e-7)
    assert_same(run_cpu(model, feeds), alone, 0)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_pass_nan_on(op, axis):
    x = normal(100, 100)
    x[np.arange(0, 100, 3), np.arange(0, 100, 3)] = np.nan
    x[1, 4], x[2, 5] = -np.inf, np.inf
    assert_same(run_node(op, x, ints(axis)), [expected_of(op, x, axis).astype(np.float32)], 0)


def test_integer_reductions_are_exact():
    assert_same(run_node("ReduceSum", ints(2**62, 1)), [ints(2**62 + 1)])
    assert_same(run_node("ReduceMean", np.int32([2**31 - 1] * 3)), [np.int32([2**31 - 1])])
    assert_same(run_node("ReduceMean", ints(-3, -4)), [ints(-3)])
    assert_same(run_node("ReduceMax", np.uint64([2**63, 1])), [np.uint64([2**63])])
    assert_same(run_node("ReduceL2", np.int32([3, -4])), [np.int32([5])])
    assert_same(run_node("ReduceMin", np.int8([])), [np.int8([127])])
    assert_same(run_node("ReduceMax", np.zeros(0, bool)), [np.array([False])])


def test_log_sum_exp_of_extreme_values():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [-np.inf, 3]])
    expected = np.float32([1000 + np.log(2), -np.inf, np.inf, np.nan, 3])
    assert_same(run_node("ReduceLogSumExp", x, ints(1), keepdims=0), [expected])
    running = np.stack([x[:, 0], expected], 1)
    assert_same(run_node("LogCumSumExp", x, axis=1, opset=29), [running])


@pytest.mark.parametrize("op", REDUCTIONS)
def test_axes_as_an_attribute(op):
    check_node(op, abs(normal(2, 3, 4)), axes=[0, -1], keepdims=0, opset=11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mean_variance_normalization_far_from_zero(dtype):
    x = normal(2, 3, 4, 5, dtype=dtype) + 1000
    exact, chosen = x.astype(np.float64), (0, 2, 3)
    expected = (exact - exact.mean(chosen, keepdims=True)) / exact.std(chosen, keepdims=True)
    assert_same(run_node("MeanVarianceNormalization", x, opset=13), [expected.astype(dtype)], 1e-4)


@examples(80)
@given(
    tensors([np.float32, np.float64, np.int32, np.uint64], min_rank=1),
    st.sampled_from([("CumSum", np.add), ("CumProd", np.multiply)]),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_running_totals(x, operator, reverse, exclusive, data):
    (op, function), axis = operator, data.draw(axes(x.ndim))
    rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    start = np.full((1, *rows.shape[1:]), function.identity, x.dtype)
    totals = function.accumulate(np.concatenate([start, rows]), dtype=x.dtype)
    totals = (totals[:-1] if exclusive else totals[1:])[:: -1 if reverse else 1]
    y = run_node(op, x, np.int32(axis), reverse=int(reverse), exclusive=int(exclusive), opset=26)
    assert_same(y, [np.moveaxis(totals, 0, axis)], 0)


def test_running_totals_of_many_columns():
    x = normal(2, 40, 600)
    assert_same(run_node("CumSum", x, np.int64(1)), [np.cumsum(x, 1)], 0)


@examples(80)
@given(
    st.sampled_from([(3, 4, 2), (5, 200), (150, 300), (1,)]),
    st.sampled_from(NUMBERS),
    st.sampled_from([("ArgMax", np.argmax), ("ArgMin", np.argmin)]),
    st.booleans(),
    st.data(),
)
def test_positions_of_extremes(shape, dtype, operator, last, data):
    (op, function), x, axis = operator, filled(shape, dtype), data.draw(axes(len(shape)))
    if x.dtype.kind == "f":
        x.reshape(-1)[5::311] = np.nan
    expected = x.shape[axis] - 1 - function(np.flip(x, axis), axis) if last else function(x, axis)
    assert_same(run_node(op, x, axis=axis, keepdims=0, select_last_index=int(last)), [expected])


@examples(80)
@given(st.sampled_from([(3, 4, 2), (40, 200), (0, 3)]), st.sampled_from(NUMBERS), st.data())
def test_top_k_breaks_ties_by_index(shape, dtype, data):
    x, axis, largest = filled(shape, dtype), data.draw(axes(len(shape))), data.draw(st.booleans())
    k = data.draw(st.integers(0, x.shape[axis]))
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, kind="stable")
    indices = np.take(order, np.arange(k), axis)
    y = run_node("TopK", x, ints(k), axis=axis, largest=int(largest), outputs=2)
    assert_same(y, [np.take_along_axis(x, indices, axis), indices])


def test_top_k_counts_nan_as_largest():
    x = np.float32([0, np.nan, -np.inf, -0.0, np.inf])
    assert run_node("TopK", x, ints(5), outputs=2)[1].tolist() == [1, 4, 0, 3, 2]
    assert run_node("TopK", x, ints(5), largest=0, outputs=2)[1].tolist() == [2, 0, 3, 4, 1]
    many = np.tile(x, 40)
    for k in (3, 20):
        assert_same(run_node("TopK", many, ints(k), outputs=2)[1], np.arange(k) * 5 + 1)
        assert_same(run_node("TopK", many, ints(k), largest=0, outputs=2)[1], np.arange(k) * 5 + 2)
    check_node("TopK", normal(3, 9), k=2, outputs=2, opset=9)


@examples(60)
@given(tensors([np.float32, np.int8, np.bool_], min_rank=1, min_size=1), st.booleans(), st.data())
def test_unique(x, in_order, data):
    axis = data.draw(st.none() | axes(x.ndim))
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if in_order else np.argsort(firsts)
    inverse = np.argsort(order)[inverse.reshape(-1)]
    expected = [np.take(values, order, axis), firsts[order], inverse, counts[order]]
    assert_same(run_node("Unique", x, axis=axis, sorted=int(in_order), outputs=4), expected)


def test_unique_strings():
    x = np.array(["b", "é", "a", "b", ""], object)
    assert run_node("Unique", x)[0].tolist() == ["", "a", "b", "é"]


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "cause"),
    [
        ("ReduceSum", [normal(2), ints(1)], 1, "axis 1 is out of range"),
        ("CumSum", [normal(2), np.int64(-2)], 1, "axis -2 is out of range"),
        ("ArgMax", [normal(0, 2)], 1, "no element to choose"),
        ("TopK", [normal(2), ints(3)], 2, "cannot take 3 of 2"),
        ("TopK", [normal(2), ints(-1)], 2, "cannot take -1 of 2"),
    ],
)
def test_bad_input_is_named(op, inputs, outputs, cause):
    with pytest.raises(epkit.InvalidInput, match=cause):
        run_node(op, *inputs, outputs=outputs)
