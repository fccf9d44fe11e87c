"""Numbers that HTP's float16 cannot hold: each gives the right answer, and masks stay on QNN."""

import warnings

import numpy as np
import pytest
from qnn_testing import SIMULATOR, assert_agrees, model_of, normal, on_cpu, on_qnn, operations_of

import epkit

LOWEST = np.finfo(np.float32).min
VISIBLE = np.tri(4, 8, 3, bool)


def floats(**numbers):
    return {name: np.asarray(number, np.float32) for name, number in numbers.items()}


def providers_of_a_right_run(session, model, feeds):
    with warnings.catch_warnings(action="ignore", category=epkit.FallbackWarning):
        y, *_ = session.run(None, feeds)
    np.testing.assert_allclose(y, on_cpu(model, feeds)[0], rtol=0.01, atol=0)
    return session.last_run.providers


@pytest.mark.filterwarnings("ignore::epkit.errors.FallbackWarning")
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("body", "x", "k"),
    [
        ("y = Div(x, k)", 1000, 1e9),
        ("y = Div(k, x)", 1000, 1e9),
        ("y = Mul(x, k)", 1e-8, 1e9),
        ("y = Add(x, k)", 1, -1e9),
        ("y = Add(x, k)", 1, -np.inf),
        ("y = Add(x, k)", 1, np.nan),
        ("y = Max(x, k)", 1, 1e9),
        ("y = MatMul(x, k)", 1e-4, [1e9] * 4),
        ("t = Add(x, k) u = Add(t, k) y = Sub(u, k)", 1, 1e9),
        ("t = Add(x, k) u = Neg(t) y = Log(u)", 1, -1e9),
        ("t = Add(x, k) y = ReduceMax(t)", 1, -1e9),
        ("t = Add(x, k) y = Softmax(t)", 1, [-1e9, -2e9, -3e9, -4e9]),
        ("t = Tanh(x) u = Mul(t, k) y = Softmax(u)", [1, 2, 3, 4], -1e9),
        ("y = Mul(x, k)", 1000, 1e-10),
        ("y = MatMul(x, k)", 1000, [1e-10] * 4),
        ("y = Div(x, k)", 1e-3, [1, 1, 1, 1e-5]),
        ("c = Less(x, k) y = Cast<to = 1>(c)", 0, 1e-10),
    ],
)
def test_a_constant_that_matters_is_refused(body, x, k, is_dynamic):
    feeds = floats(x=np.broadcast_to(x, 4))
    model = model_of(body, feeds, floats(k=k))
    if is_dynamic:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    with epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"]) as session:
        assert "cpu" in providers_of_a_right_run(session, model, feeds)
        assert session.stats["qnn"].failovers == 0


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        ("y = Log(x)", 1e5),
        ("y = Log(x)", 0),
        ("y = Log(x)", -1),
        ("y = Log(x)", 1e-10),
        ("y = Sigmoid(x)", np.nan),
        ("y = Abs(x)", -np.inf),
        ("y = Reciprocal(x)", 1e-6),
        ("y = Softmax(x)", 1e9),
        ("y = Softmax(x)", [-1e9, -2e9, -3e9, -4e9]),
        ("y = ReduceMax(x)", -np.inf),
        ("t = Abs(x) y = CastLike(t, x)", np.nan),
        ("t = Add(x, tiny) y = Log(t)", 0),
        ("y = Max(x, tiny)", 0),
        ("t = Clip(x, tiny) y = Div(tenth, t)", 0),
        ("t = Abs(x) y = ReduceLogSum(t)", 0),
    ],
)
def test_a_run_that_is_out_of_range_fails_over_alone(body, bad):
    good = floats(x=[2, 3, 4, 5])
    model = model_of(body, good, floats(tiny=1e-10, tenth=0.1))
    with epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"]) as session:
        for feeds, provider in ((floats(x=np.broadcast_to(bad, 4)), "cpu"), (good, "qnn")):
            assert providers_of_a_right_run(session, model, feeds) == (provider,)


@pytest.mark.parametrize("garbage", [np.nan, -np.inf, 1e20])
def test_a_cache_may_hold_anything_in_the_rows_that_are_not_picked(garbage):
    feeds = floats(past=[[1, 2], [garbage, 4], [5, 6]]) | {"rows": np.array([0, 2])}
    model = model_of("present = Gather(past, rows) y = Abs(present)", feeds, outputs="y, present")
    for _ in ("compiled", "cached"):
        session = epkit.InferenceSession(model.SerializeToString(), providers=[SIMULATOR, "cpu"])
        assert providers_of_a_right_run(session, model, feeds) == ("qnn",)
        picking = feeds | {"rows": np.array([0, 1])}
        assert providers_of_a_right_run(session, model, picking) == ("cpu",)


@pytest.mark.parametrize(
    ("x", "provider"),
    [([1, np.nan], "qnn"), ([-np.inf, 1], "qnn"), ([np.nan, np.inf], "cpu"), ([1, 1e20], "cpu")],
)
def test_what_is_only_moved_comes_out_as_it_went_in(x, provider):
    feeds = floats(x=x)
    model = model_of("y = Concat<axis = 0>(x, x)", feeds)
    with epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"]) as session:
        assert providers_of_a_right_run(session, model, feeds) == (provider,)


MASKED = {
    "added": "s = Add(x, mask) y = Softmax(s)",
    "chosen": "s = Where(visible, x, k) y = Softmax(s)",
    "subtracted": "n = Neg(mask) s = Sub(x, n) y = Softmax(s)",
    "scaled": "t = Add(x, mask) s = Div(t, eight) y = Softmax(s)",
    "twice": "t = Add(x, mask) u = Add(t, mask) s = Max(u, k) y = Softmax(s)",
    "spelt out": """s = Add(x, mask) m = ReduceMax(s, last) d = Sub(s, m) e = Exp(d)
        t = ReduceSum(e, last) y = Div(e, t)""",
}


@pytest.mark.parametrize("hidden", [LOWEST, -np.inf, -1e9])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("use", MASKED)
def test_masks_stay_on_qnn(use, is_fed, hidden):
    mask = floats(mask=np.where(VISIBLE, 0, hidden)) | {"visible": VISIBLE}
    feeds = {"x": 10 * normal(4, 8)} | (mask if is_fed else {})
    constants = floats(k=hidden, eight=8) | {"last": [-1]} | ({} if is_fed else mask)
    assert_agrees(model_of(MASKED[use], feeds, constants), feeds)


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.parametrize(
    ("body", "k"),
    [
        ("n = Sub(one, m) b = Mul(n, k) s = Add(x, b)", LOWEST),
        ("n = Sub(m, one) b = Mul(n, k) s = Add(x, b)", 1e9),
        ("n = Sub(one, m) b = Mul(k, n) s = Sub(x, b)", 1e9),
    ],
)
def test_a_mask_that_is_switched_by_zeros_and_ones(body, k, dtype):
    feeds = {"x": 10 * normal(4, 8), "on": VISIBLE.astype(dtype)}
    model = model_of(f"m = Cast<to = 1>(on) {body} y = Softmax(s)", feeds, floats(k=k, one=1))
    assert_agrees(model, feeds)
    with on_qnn(model) as session, pytest.raises(epkit.FallbackError, match="neither 0 nor 1"):
        session.run(None, feeds | {"on": np.arange(32, dtype=dtype).reshape(4, 8)})


@pytest.mark.parametrize("hidden", [LOWEST, -np.inf, 1e9])
def test_a_mask_that_is_a_result_is_put_back(hidden):
    feeds = {"x": normal(4, 8), "visible": VISIBLE}
    model = model_of("y = Where(visible, x, k)", feeds, floats(k=hidden))
    for _ in ("compiled", "cached"):
        with on_qnn(model.SerializeToString()) as session:
            providers_of_a_right_run(session, model, feeds)


def test_a_fed_mask_may_be_compared_with_minus_infinity():
    feeds = floats(x=[1, -np.inf])
    model = model_of("c = Equal(x, k) y = Cast<to = 1>(c)", feeds, floats(k=-np.inf))
    with epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"]) as session:
        assert providers_of_a_right_run(session, model, feeds) == ("qnn",)
        assert providers_of_a_right_run(session, model, floats(x=[1, LOWEST])) == ("cpu",)


def test_a_mask_is_still_one_when_it_comes_from_the_cache():
    feeds = {"x": normal(4, 8)} | floats(mask=np.where(VISIBLE, 0, LOWEST))
    for _ in range(2):
        assert_agrees(model_of(MASKED["added"], feeds).SerializeToString(), feeds)


@pytest.mark.parametrize("mask", [VISIBLE, np.where(VISIBLE, 0, LOWEST).astype(np.float32)])
def test_onnxs_attention_is_one_partition(mask):
    feeds = {name: normal(1, 2, 8 if name != "q" else 4, 16) for name in "qkv"} | {"mask": mask}
    model = model_of("y = Attention<is_causal = 1>(q, k, v, mask)", feeds, opset=24)
    assert_agrees(model, feeds)
    assert "Softmax" in operations_of(model)


def test_a_causal_mask_as_transformers_exports_it():
    body = """shape = Shape(x) full = ConstantOfShape<value = float[1] {-3.4028235e38}>(shape)
        later = Not(visible) factor = Cast<to = 1>(later) causal = Mul(full, factor)
        sum = Add(causal, padding) hides = Equal(sum, zero) mask = Where(hides, lowest, causal)
        same = Equal(mask, lowest) s = Add(x, mask) p = Softmax(s) y = Where(same, zero, p)"""
    feeds = {"x": normal(4, 8), "visible": VISIBLE} | floats(padding=np.arange(8) > 0)
    assert_agrees(model_of(body, feeds, floats(lowest=LOWEST, zero=0)), feeds)


@pytest.mark.parametrize(
    "body",
    [
        "y = Clip(x, low, high)",
        "t = Max(x, low) y = Min(t, high)",
        "c = Less(x, high) y = Where(c, x, tiny)",
        "n = ReduceL2(x) m = Clip(n, tiny) y = Div(x, m)",
        "y = Add(x, mixed)",
        "y = Mul(x, mixed)",
    ],
)
def test_bounds_and_epsilons_that_do_not_bite_stay_on_qnn(body):
    feeds = {"x": normal(4)}
    constants = floats(low=LOWEST, high=np.inf, tiny=1e-12, mixed=[1e-20, 1, 0, -2])
    assert_agrees(model_of(body, feeds, constants), feeds)
