"""What the conformance cases leave out: halves, long rows, odd layouts, and fusion."""

import numpy as np
import pytest
from cpu_testing import assert_same, examples, normal, run_cpu, run_onnxruntime, text_model
from cuda_testing import FLOATS, HALVES, TOLERANCES, check_node, cuda_session, run_cuda
from hypothesis import given, strategies as st

import epkit
from epkit.sdk import DataType
from epkit_cuda._tracing.tensors import Tensor

pytestmark = pytest.mark.usefixtures("small_gpu")
floats = pytest.mark.parametrize("dtype", FLOATS)


def check_graph(text, **feeds):
    model = text_model(text)
    outputs, kernels = run_cuda(model, feeds)
    assert_same(outputs, run_onnxruntime(model, feeds))
    return kernels


@floats
@pytest.mark.parametrize("length", [7, 64, 301, 2400])
def test_rows(either_order, length, dtype):
    x, scale, bias = (normal(*shape, dtype=dtype) for shape in [(5, length), (length,), (length,)])
    check_node("LogSoftmax", x)
    check_node(
        "LayerNormalization", x + 30, scale, bias, outputs=3, tolerance=max(5e-3, TOLERANCES[dtype])
    )


@floats
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 1500), 1), ((700, 5), 0), ((4, 9, 70), 1), ((1, 1 << 14), 1)]
)
def test_lines(either_order, shape, axis, dtype):
    x = normal(*shape, dtype=dtype)
    check_node("ReduceMean", x, np.array([axis]), constant=[1])
    check_node("ArgMax", np.round(x), axis=axis, select_last_index=1)


def test_a_scan_carries_across_chunks(either_order):
    x = np.arange(2 * 600).reshape(2, 600) % 7
    check_node("CumSum", x, np.array(1), constant=[1], reverse=1, exclusive=1)


@floats
@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_pools(op, channels, dtype):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
    check_node(op, normal(2, channels, 8, 7, dtype=dtype), **window)


@pytest.mark.parametrize(
    ("op", "tensors", "vectors"),
    [
        ("com.microsoft.SkipLayerNormalization", 2, 3),
        ("com.microsoft.SkipSimplifiedLayerNormalization", 2, 2),
        ("com.microsoft.BiasGelu", 1, 1),
        ("com.microsoft.FastGelu", 1, 1),
        ("com.microsoft.QuickGelu", 1, 0),
        ("SimplifiedLayerNormalization", 1, 1),
    ],
)
def test_operators_of_optimised_transformers(op, tensors, vectors):
    shapes = [(2, 3, 8)] * tensors + [(8,)] * vectors
    check_node(op, *(normal(*shape, seed=seed) for seed, shape in enumerate(shapes)))


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_resized_and_scattered(dtype):
    x = normal(1, 2, 4, 5, dtype=dtype)
    scales = np.array([1, 1, 2, 1.5], np.float32)
    check_node("Resize", x, None, scales, constant=[2], mode="linear")
    indices = np.zeros((1, 2, 4, 5), np.int64)
    check_node("ScatterElements", x, indices, x, axis=3, reduction="add")


@pytest.mark.parametrize("dtype", [*FLOATS, np.float64, np.int64, np.uint8])
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("shape", "k", "passes"), [((3, 9), 9, 1), ((2, 150), 70, 2), ((1, 4100), 2, 3), ((2, 5), 0, 0)]
)
def test_top_k_keeps_the_order_of_ties(shape, k, passes, largest, dtype):
    x = np.abs(normal(*shape) * 9).round().astype(dtype)
    assert (
        check_node("TopK", x, np.array([k]), constant=[1], largest=largest, outputs=2, opset=24)[
            "top_k"
        ]
        == passes
    )


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_along_an_outer_axis_takes_nan_for_the_largest(largest):
    x = normal(70, 2, 3)
    x[::9] = np.nan
    check_node("TopK", x, np.array([66]), axis=0, largest=largest, outputs=2, oracle=run_cpu)


def test_top_k_beyond_the_axis_is_an_error():
    with pytest.raises(epkit.InvalidInput, match="k must be"):
        check_node("TopK", normal(3), np.array([4]), outputs=2)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    grid = normal(2, 3, 8, 2) * 1.5
    assert check_node("GridSample", normal(2, 3, 4, 5), grid, **options).total() == 1
    if padding != "reflection":  # Which has no meaning this far out.
        grid[0, 0, :4, 0] = np.nan, np.inf, -np.inf, 1e30
        check_node("GridSample", normal(2, 3, 4, 5), grid, oracle=run_cpu, **options)


@floats
def test_grid_sample_in_other_forms(dtype):
    check_node("GridSample", normal(1, 2, 3, 4, 5, dtype=dtype), normal(1, 2, 3, 2, 3, dtype=dtype))
    inputs = normal(1, 2, 1, 5, dtype=dtype), normal(1, 2, 3, 2, dtype=dtype)
    check_node("com.microsoft.GridSample", *inputs, mode="bicubic")


def test_a_chain_with_a_gather_is_one_launch():
    kernels = check_graph(
        """g (float[9, 8] table, int64[2, 3] ids, float[8] b) => (bool[2, 3, 8] y) {
            rows = Gather(table, ids)
            shifted = Add(rows, b)
            gate = Sigmoid(shifted)
            y = Less(gate, b)
        }""",
        table=normal(9, 8),
        ids=np.array([[0, -1, 8], [3, 3, -9]]),
        b=normal(8),
    )
    assert kernels == {"elementwise": 1}


def test_a_value_that_is_used_twice_is_not_fused_away():
    check_graph(
        """g (float[3, 8] x, float[8, 8] w) => (float[3, 8] p, float[3, 8] y, float[3, 8] z) {
            p = MatMul(x, w)
            y = Relu(p)
            q = MatMul(y, w)
            z = Add(q, q)
        }""",
        x=normal(3, 8),
        w=normal(8, 8),
    )


def test_a_long_chain_is_cut_into_kernels_that_fit():
    steps = "\n".join(f"v{index + 1} = Add(v{index}, x)" for index in range(300))
    text = f"g (float[4] v0, float[4] x) => (float[4] v300) {{ {steps} }}"
    assert 1 < check_graph(text, v0=normal(4), x=np.ones(4, np.float32)).total() < 30


def test_shape_arithmetic_launches_nothing():
    kernels = check_graph(
        """g (float[n, m, 4] x) => (float[?, ?] y, int64[3] shape)
        <int64[1] zero = {0}, int64[2] parts = {1, 2}, int64[1] rest = {-1}> {
            shape = Shape(x)
            n, others = Split(shape, parts)
            m = Gather(others, zero)
            rows = Mul(n, m)
            wanted = Concat<axis = 0>(rows, rest)
            flat = Reshape(x, wanted)
            y = Neg(flat)
        }""",
        x=normal(2, 3, 4),
    )
    assert kernels.total() == 1


def test_a_shape_that_depends_on_data_is_left_to_the_next_provider():
    model = text_model("""g (int64[n] x) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> {
        doubled = Add(x, x)
        count = ReduceMax<keepdims = 0>(doubled)
        steps = Range(zero, count, one)
        y = Neg(steps)
    }""")
    with epkit.InferenceSession(model, providers=["cuda", "cpu"], strict=True) as session:
        assert session.placement.counts == {"cuda": 3, "cpu": 1}
        for largest in (2, 3):
            assert_same(session.run(None, {"x": np.array([1, largest])}), [-np.arange(2 * largest)])


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        ("Add(a, b)", "do not broadcast"),
        ("MatMul(a, b)", "cannot be multiplied"),
        ("Concat<axis = 0>(a, b)", "cannot be joined"),
        ("LayerNormalization(a, b)", "broadcast"),
    ],
)
def test_shapes_that_do_not_fit_name_the_node(node, complaint):
    model = text_model(f"g (float[p, q] a, float[r, s] b) => (float[?, ?] y) {{ [n] y = {node} }}")
    with (
        cuda_session(model) as session,
        pytest.raises(epkit.InvalidInput, match=complaint) as error,
    ):
        session.run(None, {"a": normal(2, 3), "b": normal(4, 5)})
    assert error.value.node == "n"


@examples(200)
@given(st.data())
def test_views_agree_with_numpy(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    array = np.arange(np.prod(shape)).reshape(shape)
    tensor = Tensor.of(array, DataType.INT64)
    axes = data.draw(st.permutations(range(array.ndim)))
    array, tensor = array.transpose(axes), tensor.transposed(*axes)
    part = data.draw(st.slices(array.shape[0]))
    array, tensor = array[part], tensor.along(0, range(array.shape[0])[part])
    np.testing.assert_array_equal(tensor.known, array)

    wanted = data.draw(st.permutations([*array.shape[2:], int(np.prod(array.shape[:2])), 1]))
    reshaped, expected = tensor.reshaped(wanted), array.reshape(wanted)
    assert (reshaped is not None) == (array.size == 0 or np.shares_memory(array, expected))
    if reshaped is not None:
        np.testing.assert_array_equal(reshaped.known, expected)
