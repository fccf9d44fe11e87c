"""What onnx's own cases leave out: constants as weights, HTP's traps, layouts and fusions."""

import numpy as np
import pytest
import random_graphs
from qnn_testing import (
    SIMULATOR,
    assert_agrees,
    model_of,
    normal,
    on_cpu,
    on_qnn,
    operations_of,
    refusal_of,
)

import epkit


@pytest.mark.parametrize("seed", range(40))
def test_random_chain(seed):
    random_graphs.check(seed)


@pytest.mark.parametrize("norm", ["LayerNormalization", "RMSNormalization"])
@pytest.mark.parametrize(
    ("shape", "addend"), [((2, 16, 384), (1, 16, 384)), ((8, 2, 32, 32), (8, 1, 32, 32))]
)
def test_a_broadcast_before_a_norm_is_not_garbled(norm, shape, addend):
    feeds = {"x": normal(*shape)}
    constants = {"p": normal(*addend, seed=1), "g": normal(shape[-1], seed=2)}
    assert_agrees(model_of(f"t = Add(x, p) y = {norm}(t, g)", feeds, constants, opset=23), feeds)


@pytest.mark.parametrize(("length", "kernel"), [(8, 5), (16, 11), (64, 21)])
@pytest.mark.parametrize(
    "node",
    [
        "Conv<{}>(x, w)",
        "Conv<{}, strides = [2]>(x, w)",
        "ConvTranspose<{}>(x, w)",
        "MaxPool<{}>(x)",
        "AveragePool<{}>(x)",
    ],
)
def test_a_line_with_wide_padding(node, length, kernel):
    feeds = {"x": normal(1, 4, length)}
    body = "y = " + node.format(f"kernel_shape = [{kernel}], pads = {[kernel // 2] * 2}")
    assert_agrees(model_of(body, feeds, {"w": normal(4, 4, kernel, seed=1)}), feeds)


def test_a_sigmoid_after_a_convolution_of_several_volumes():
    feeds = {"x": normal(3, 3, 2, 3, 1)}
    model = model_of("t = Conv(x, w) y = Sigmoid(t)", feeds, {"w": normal(3, 3, 1, 1, 1)})
    assert_agrees(model, feeds)


def test_a_pad_between_convolutions_of_a_line():
    feeds = {"x": normal(1, 4, 1, 20)}
    constants = {"w": normal(4, 4, 1, 5, seed=1) / 4, "p": np.array([0, 0, 0, 4] * 2)}
    body = "a = Conv(x, w) b = Pad(a, p) y = Conv<dilations = [1, 2]>(b, w)"
    assert_agrees(model_of(body, feeds, constants), feeds)


@pytest.mark.parametrize("pads", [[0, 0, 0, 28], [0, 3, 0, 25], [1, 0, 2, 28]])
def test_a_padded_last_axis_before_a_product(pads):
    feeds = {"x": normal(6, 100)}
    constants = {"p": pads, "w": normal(128, 32, seed=1)}
    assert_agrees(model_of("t = Pad(x, p) y = MatMul(t, w)", feeds, constants), feeds)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_takes_negative_int64_indices_on_any_axis(axis):
    feeds = {"x": normal(5, 6, 7), "i": np.array([[4, -1], [0, -5]])}
    assert_agrees(model_of(f"y = Gather<axis = {axis}>(x, i)", feeds), feeds)


@pytest.mark.parametrize("body", ["y = Gather(x, i)", "j = Add(i, i) y = Gather(x, j)"])
@pytest.mark.parametrize("index", [5, -6, 10**6])
def test_an_index_out_of_range_is_the_callers_error(body, index):
    feeds = {"x": normal(5, 3), "i": np.array([0, index])}
    with on_qnn(model_of(body, feeds)) as session:
        with pytest.raises(epkit.InvalidInput, match="outside the range from -5 to 4"):
            session.run(None, feeds)
        (rows,) = session.run(None, feeds | {"i": np.array([0, 0])})
    np.testing.assert_allclose(rows, feeds["x"][[0, 0]], atol=0.01)


@pytest.mark.parametrize("operator", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Less", "Equal"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int64])
def test_integers_are_exact_and_wrap(operator, dtype):
    numbers = np.random.default_rng(0).integers(-30_000, 30_000, (2, 40)).astype(dtype)
    feeds = {"a": numbers[0], "b": numbers[1] | 1}
    assert_agrees(model_of(f"y = {operator}(a, b)", feeds), feeds)


@pytest.mark.parametrize(
    ("body", "a", "b"),
    [
        ("y = Max(a, b)", [2**40, 1], [1, 1]),
        ("y = Add(a, b)", [2**31 - 9, 1], [2**30, 1]),
        ("y = Sub(a, b)", [-(2**31) + 9, 1], [2**30]),
        ("y = Mul(a, b)", [2**20, 1], [2**20 + 1, 1]),
        ("y = Mul(a, b)", [2**20, 1], [-(2**20) - 1]),
        ("t = Max(a, b) y = ReduceSum(t)", [2**24, 1], [1, 1]),
    ],
)
def test_int64_beyond_what_qnn_holds_fails_over(body, a, b):
    feeds = {"a": np.array(a), "b": np.array(b)}
    model = model_of(body, feeds)
    with epkit.InferenceSession(model, providers=[SIMULATOR, "cpu"]) as session:
        with pytest.warns(epkit.FallbackWarning, match="QNN"):
            results = session.run(None, feeds)
        assert session.last_run.providers == ("cpu",)
    np.testing.assert_array_equal(results, on_cpu(model, feeds))


def test_an_overflow_comes_out_as_infinity():
    feeds = {"x": np.array([0, 3001, -3001], np.float32)}
    with on_qnn(model_of("t = Exp(x) y = Mul(t, x)", feeds)) as session:
        np.testing.assert_array_equal(session.run(None, feeds)[0], [0, np.inf, 0])


@pytest.mark.parametrize(
    "operator",
    [
        "Asinh",
        "Atan",
        "Ceil",
        "Celu",
        "Cosh",
        "Elu",
        "Erf",
        "Exp",
        "Floor",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "LogSoftmax",
        "Mish",
        "Round",
        "Selu",
        "Sigmoid",
        "Sign",
        "Sinh",
        "Softmax",
        "Softplus",
        "Softsign",
        "Tanh",
    ],
)
def test_functions_hold_over_all_of_float16(operator):
    sizes = np.geomspace(1e-3, 30_000, 64).astype(np.float16).astype(np.float32)
    feeds = {"x": np.stack([sizes, -sizes], -1)}
    model = model_of(f"y = {operator}(x)", feeds)
    with on_qnn(model) as session:
        results = session.run(None, feeds)[0], on_cpu(model, feeds)[0]
    ours, expected = (np.clip(result, -30_000, 30_000) for result in results)
    np.testing.assert_allclose(ours, expected, rtol=0.01, atol=0.01)


def test_negative_numbers_are_true():
    feeds = {"x": np.array([-1.5, 0, 0.25], np.float32)}
    assert_agrees(model_of("y = Cast<to = 9>(x)", feeds), feeds)


@pytest.mark.parametrize(
    "equation", ["bij,bjk->bik", "bij,bjk->kib", "bij,bjk", "bij,bjk->i", "bij,bkl->bjl"]
)
def test_einsum(equation):
    feeds = {"a": normal(2, 3, 4), "b": normal(2, 4, 5, seed=1)}
    assert_agrees(model_of(f'y = Einsum<equation = "{equation}">(a, b)', feeds), feeds)


@pytest.mark.parametrize("operator", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers_with_constant_weights(operator):
    width = 6 * {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    feeds = {"x": normal(5, 2, 4), "h": normal(2, 2, 6, seed=4)}
    weights = {
        "w": normal(2, width, 4) / 2,
        "r": normal(2, width, 6) / 3,
        "b": normal(2, 2 * width),
    }
    body = f'y, z = {operator}<hidden_size = 6, direction = "bidirectional">(x, w, r, b, , h)'
    assert_agrees(model_of(body, feeds, weights, "y, z"), feeds)


def test_a_partition_stays_channels_last():
    feeds = {"x": normal(1, 4, 8, 8)}
    constants = {
        "w": normal(4, 4, 3, 3) / 6,
        "v": normal(4, 8, 1, 1) / 3,
        "c": np.abs(normal(4)) + 0.5,
        "scales": np.array([1, 1, 2, 2], np.float32),
    }
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = BatchNormalization(a, c, c, c, c)
        g = GlobalAveragePool(b)
        s = Sigmoid(g)
        d = Mul(b, s)
        e = Concat<axis = 1>(d, x)
        f = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
        r = Resize<mode = "linear">(f, , scales)
        y = Conv(r, v)
    """
    model = model_of(body, feeds, constants)
    assert_agrees(model, feeds)
    assert operations_of(model).count("Transpose") == 2


GELU = "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
LAYER_NORM = """
    m = ReduceMean<axes = [-1]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes = [-1]>(p)
    e = Add(v, tiny) s = Sqrt(e) n = Div(d, s) t = Mul(n, g) y = Add(t, g)
"""
HARD_SWISH = "a = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) y = Mul(x, a)"
UNSCALED_NORM = LAYER_NORM.replace("n = Div(d, s) t = Mul(n, g) y = Add(t, g)", "y = Div(d, s)")


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (GELU, "Gelu"),
        (HARD_SWISH, "HardSwish"),
        (LAYER_NORM, "LayerNorm"),
        (UNSCALED_NORM, "LayerNorm"),
    ],
)
def test_patterns_become_one_operation(body, fused):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2, "tiny": 1e-5, "g": normal(32)}
    constants = {name: np.float32(number) for name, number in numbers.items()}
    feeds = {"x": 300 * normal(2, 3, 32)}  # Its squares would overflow.
    model = model_of(body, feeds, constants, opset=17)
    assert_agrees(model, feeds)
    assert [kind for kind in operations_of(model) if kind != "Reshape"] == [fused]


@pytest.mark.parametrize(
    ("body", "x", "reason"),
    [
        ("y = Relu(x)", np.zeros((0, 3), np.float32), "a tensor with no elements"),
        ("y = Relu(x)", np.zeros(3), "QNN has no double tensors"),
        ("y = Det(x)", normal(2, 2), "no kernel for Det"),
        ("y = Mul(x, large)", normal(3), "beyond 65504"),
        ("y = Tile(x, twos)", normal(*[2] * 7), r"HTP refuses Tile\(float32\[2, 2,"),
    ],
)
def test_refusals_give_reasons(body, x, reason):
    model = model_of(body, {"x": x}, {"large": np.float32(1e6), "twos": np.full(7, 2)})
    assert refusal_of(model, {"x": x}, reason)


def test_the_cpu_backend_computes_in_float32(cpu_backend):
    for seed in range(40):
        chain = random_graphs.Chain(seed)
        assert_agrees(chain.model(), chain.feeds, 1e-4, cpu_backend)


def test_an_unknown_attribute_of_a_microsoft_operator_is_refused():
    model = model_of("y = com.microsoft.Gelu <speed = 0> (x)", {"x": normal(4)})
    with pytest.raises(epkit.UnsupportedModel, match=r"qnn: [^;]*unknown attribute 'speed'"):
        on_qnn(model)


@pytest.mark.parametrize("constant", ["table", "indices"])
def test_the_last_row_of_a_narrow_table_of_integers(constant):
    feeds = {"table": np.arange(1, 9).reshape(4, 2), "indices": np.arange(100) % 4}
    constants = {constant: feeds.pop(constant)}
    assert_agrees(model_of("y = Gather(table, indices)", feeds, constants), feeds)


def test_scores_hidden_by_a_mask_that_is_computed_from_a_sum():
    body = """length = ReduceSum(mask, one) ends = Add(length, offsets) last = Min(ends, length)
        visible = Less(rows, last) y = Where(visible, x, hidden)"""
    feeds = {"mask": (np.arange(32) < 9).astype(np.int64)[None], "x": normal(1, 4, 8, 32)}
    constants = {"one": [1], "offsets": np.arange(-7, 1).reshape(1, 1, 8, 1)}
    constants |= {"rows": np.arange(32), "hidden": np.float32(-7)}
    assert_agrees(model_of(body, feeds, constants), feeds)
