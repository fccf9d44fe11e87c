import math

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    examples,
    normal,
    run_cpu,
    run_node,
    run_reference,
    text_model,
)
from hypothesis import given, strategies as st
from tensor_strategies import INTEGERS, MOVABLE, NUMBERS, broadcastable, filled, ints

import epkit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BINARY = {
    "Add": (np.add, NUMBERS),
    "Sub": (np.subtract, NUMBERS),
    "Mul": (np.multiply, NUMBERS),
    "Max": (np.maximum, NUMBERS),
    "Min": (np.minimum, NUMBERS),
    "Less": (np.less, NUMBERS),
    "Greater": (np.greater, NUMBERS),
    "LessOrEqual": (np.less_equal, NUMBERS),
    "GreaterOrEqual": (np.greater_equal, NUMBERS),
    "Equal": (np.equal, [*NUMBERS, np.bool_, object]),
    "And": (np.logical_and, [np.bool_]),
    "Or": (np.logical_or, [np.bool_]),
    "Xor": (np.logical_xor, [np.bool_]),
    "BitwiseAnd": (np.bitwise_and, INTEGERS),
    "BitwiseOr": (np.bitwise_or, INTEGERS),
    "BitwiseXor": (np.bitwise_xor, INTEGERS),
}


def softplus(x):
    return np.logaddexp(x, 0)


def exponential_unit(x, alpha, gamma=1.0, rate=1.0):
    return gamma * np.where(x < 0, alpha * np.expm1(rate * x), x)


FUNCTIONS = {
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sqrt": np.sqrt,
    "Erf": np.vectorize(math.erf),
    "Reciprocal": np.reciprocal,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Elu": lambda x: exponential_unit(x, 1),
    "Selu": lambda x: exponential_unit(x, 1.67326319217681884765625, 1.05070102214813232421875),
    "Relu": lambda x: np.maximum(x, 0),
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}


@examples(200)
@given(st.sampled_from(list(BINARY)), broadcastable(2), st.data())
def test_binary_operators_broadcast_as_numpy_does(op, shapes, data):
    function, dtypes = BINARY[op]
    dtype = data.draw(st.sampled_from(dtypes))
    a, b = filled(shapes[0], dtype), filled(shapes[1], dtype, seed=1)
    assert_same(run_node(op, a, b), [function(a, b)])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize(
    "shapes",
    [
        ((9001, 3), (3,)),
        ((63,), (40, 50, 63)),
        ((300, 1), (300, 301)),
        ((70, 1, 5), (99, 5)),
        ((3001, 3), (3001, 1)),
        ((5, 300, 1, 2), (3, 2)),
    ],
)
def test_large_broadcasts(shapes, dtype):
    a, b = filled(shapes[0], dtype), filled(shapes[1], dtype, seed=1)
    assert_same(run_node("Sub", a, b), [a - b])
    assert_same(run_node("Less", a, b), [a < b])


def test_working_in_place_spares_values_that_are_read_again():
    model = text_model("""g (float[N] x, float[M, N] z) => (float[N] a, float[M, N] y) {
        a = Neg(x)  b = Abs(a)  c = Mul(b, b)  d = Sub(c, b)  e = Add(d, z)  y = Add(e, a) }""")
    x, z = normal(70), normal(3, 70)
    assert_same(run_cpu(model, {"x": x, "z": z}), [-x, x * x - abs(x) + z - x])
    assert_same(x, normal(70), 0)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_at_the_limits(dtype):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, -7, -2, -1, 1, 2, 7, info.max) if v >= info.min and v]
    a, b = np.array(values, dtype)[:, None], np.array(values, dtype)
    whole = [[abs(x) // abs(y) * (1 if x * y > 0 else -1) for y in values] for x in values]
    wrapped = (np.array(whole, object) % 2**64).astype(np.uint64).astype(dtype)
    assert_same(run_node("Div", a, b), [wrapped])
    assert_same(run_node("Mod", a, b), [np.mod(a, b)])
    assert_same(run_node("Mod", a, b, fmod=1), [np.fmod(a, b)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_any_distance(dtype):
    x = ints(-128, -1, 1, 77).astype(dtype)[:, None]
    distances = np.arange(-2, 67).astype(dtype)
    for direction in ("LEFT", "RIGHT"):
        check_node("BitShift", x, distances, direction=direction, opset=28, oracle=run_reference)


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_max_and_min_pass_nan_on(op):
    values = np.array([np.nan, 1, -np.inf], np.float32)
    assert_same(run_node(op, values[:, None], values), [BINARY[op][0](values[:, None], values)])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_sum_and_mean_of_several(count):
    terms = [normal(*shape) for shape in [(2, 1), (3,), (4, 1, 1)][:count]]
    assert_same(run_node("Sum", *terms), [sum(terms)])
    assert_same(run_node("Mean", *terms), [sum(terms) / count])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, -1, 0.5, -0.5, 1.7])
def test_powers_agree_with_the_general_case(exponent):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, *normal(40)], np.float32)
    expected = np.power(x.astype(np.float64), np.full(x.shape, np.float32(exponent)))
    assert_same(run_node("Pow", x, np.float32(exponent)), [expected.astype(np.float32)])


def test_powers_of_mixed_types():
    assert_same(run_node("Pow", ints(3, -1, 2, 1), ints(39, -3, -1, -5)), [ints(3**39, -1, 0, 1)])
    assert_same(run_node("Pow", np.float32([-1]), ints(2**24 + 1)), [np.float32([-1])])
    assert_same(run_node("Pow", np.int32([9, 10]), np.float16(0.5)), [np.int32([3, 3])])
    assert_same(run_node("Pow", np.float32(3), np.float32([[2]])), [np.float32([[9]])])


@examples(60)
@given(broadcastable(3), st.sampled_from(MOVABLE))
def test_where(shapes, dtype):
    inputs = filled(shapes[0], np.bool_), filled(shapes[1], dtype), filled(shapes[2], dtype, 1)
    assert_same(run_node("Where", *inputs), [np.where(*inputs)])


def test_any_byte_but_zero_is_true():
    odd = np.uint8([0, 2, 255]).view(np.bool_)
    assert_same(run_node("And", odd, np.True_), [np.array([False, True, True])])
    assert_same(run_node("Where", odd, ints(1), ints(0)), [ints(0, 1, 1)])


def samples(dtype):
    """Every order of magnitude, the halves, and the floats next to the zeros of sine and cosine."""
    sizes = np.geomspace(1e-45, 3e38, 4000), np.linspace(0, 30, 4001), np.arange(3000) * np.pi / 2
    positive = np.concatenate([*sizes, np.arange(99) / 2, np.geomspace(1e4, 2**20, 2000)])
    return np.concatenate([positive, -positive, [np.inf, -np.inf, np.nan]]).astype(dtype)


@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 6e-7), (np.float64, 1e-14)])
def test_functions_have_a_small_relative_error(op, dtype, tolerance):
    x = samples(dtype)
    (y,) = run_node(op, x, opset=29)
    expected = FUNCTIONS[op](x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(y, expected, rtol=tolerance, atol=1e-35, strict=True)


@pytest.mark.parametrize(
    ("op", "attributes", "logit"),
    [
        ("Swish", {}, lambda x: x),
        ("Swish", {"alpha": -1.702}, lambda x: -1.702 * x),
        ("Gelu", {"approximate": "tanh"}, lambda x: (8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ],
)
def test_gated_functions_have_a_small_error_at_every_size(op, attributes, logit):
    x = samples(np.float32)
    (y,) = run_node(op, x, opset=28, **attributes)
    expected = x / (1 + np.exp(-logit(x.astype(np.float64))))
    np.testing.assert_allclose(y, expected, rtol=5e-7, atol=1e-7)
    np.testing.assert_allclose(y, expected, rtol=2e-5, atol=1e-35)


@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round", "Sin"])
def test_the_sign_of_zero(op):
    x = np.float32([0.0, -0.0, 0.3, -0.3, 0.7, -0.7])
    assert_same(np.signbit(run_node(op, x)[0]), np.signbit(FUNCTIONS[op](x)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LeakyRelu", {"alpha": 1.5}),
        ("HardSigmoid", {"alpha": 0.25, "beta": 0.375}),
        ("HardSwish", {}),
        ("Swish", {"alpha": 1.75}),
        ("Gelu", {}),
        ("Gelu", {"approximate": "tanh"}),
        ("Celu", {"alpha": 2.0}),
        ("Celu", {"alpha": -2.0}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("Shrink", {"lambd": 0.5, "bias": 0.25}),
    ],
)
def test_activations(op, attributes, dtype):
    tolerance = 4e-3 if dtype is np.float16 else 1e-6
    x = 3 * normal(5, 41, dtype=dtype)
    check_node(op, x, opset=28, oracle=run_reference, tolerance=tolerance, **attributes)


@examples(60)
@given(st.sampled_from(NUMBERS), st.lists(st.none() | st.integers(0, 9), min_size=2, max_size=2))
def test_clip_with_constant_and_fed_bounds(dtype, bounds):
    x = filled((3, 7), dtype)
    low, high = (None if bound is None else dtype(bound) for bound in bounds)
    expected = x if low is None else np.maximum(x, low)
    expected = expected if high is None else np.minimum(expected, high)
    for constant in ((), (1, 2)):
        assert_same(run_node("Clip", x, low, high, constant=constant), [expected])


def test_bounds_of_a_double_clip_are_not_rounded():
    (y,) = run_node("Clip", np.float64([0, 1]), 0.1, 0.7, constant=(1, 2))
    assert y.tolist() == [0.1, 0.7]


def test_old_opsets():
    check_node("Clip", normal(9), min=-0.5, opset=7)
    check_node("PRelu", normal(2, 3, 4), normal(3, 1), opset=7)
    check_node("Selu", normal(9), opset=7)
    assert_same(
        run_node("Shrink", np.uint8([1, 5]), lambd=1.5, bias=1.0, opset=9), [np.uint8([0, 4])]
    )
    assert_same(run_node("Erf", np.int32([0, 1, 9]), opset=9), [np.int32([0, 0, 1])])


def test_dropout():
    x = normal(100, 100)
    assert_same(run_node("Dropout", x, outputs=2), [x, np.ones(x.shape, bool)], 0)
    assert_same(run_node("Dropout", x, outputs=2, opset=7), [x, np.ones_like(x)], 0)
    assert_same(run_node("Dropout", x, np.float32(0.25), np.False_), [x], 0)
    y, mask = run_node("Dropout", x, np.float32(0.25), np.True_, outputs=2, seed=3)
    assert_same(y, x * mask / np.float32(0.75))
    assert 0.73 < mask.mean() < 0.77


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [
        ("Add", [normal(2, 3), normal(4)], r"\[2, 3\] and \[4\] do not broadcast"),
        ("Div", [ints(1, 2), ints(1, 0)], "divided by zero"),
        ("Mod", [ints(1, 2), ints(0)], "divided by zero"),
        ("PRelu", [normal(1), normal(3)], "do not broadcast"),
        ("Clip", [normal(3), normal(3)], "cannot reshape"),
        ("Dropout", [normal(3), np.float32(1), np.True_], r"ratio must be in \[0, 1\)"),
    ],
)
def test_bad_input_is_named(op, inputs, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(op, *inputs)
