"""Products in bfloat16, by each method, at sizes on both sides of the words, tiles and blocks.

The oracle rounds the operands and sums in double precision. Its tolerance is a hundredth of what
the rounding changes, so a product that stays in float32 fails as one that reads a wrong word does.
"""

import math
from itertools import product

import numpy as np
import pytest
from bfloat16_testing import METHODS, bfloat16_session, model_of, rounded, use_method
from cpu_testing import assert_same, node_model, normal, run_onnxruntime
from tile_testing import at_fence

TOLERANCE = 3e-5


@pytest.fixture(params=METHODS, autouse=True)
def method(request, monkeypatch):
    with use_method(monkeypatch, request.param):
        yield request.param


@pytest.fixture
def activations(method):
    """What the method makes of an operand that is no constant."""
    return (lambda x: x) if method == "weights" else rounded


def run(session, **feeds):
    return session.run(None, {name: at_fence(name, x) for name, x in feeds.items()})[0]


def exact_product(a, b):
    return (a.astype(float) @ b).astype(np.float32)


@pytest.mark.parametrize("transB", [0, 1])
@pytest.mark.parametrize(
    ("depth", "columns"),
    [(32, 16), (33, 17), (34, 33), (35, 49), (63, 64), (129, 65), (769, 330), (1541, 31)],
)
def test_products_with_weights(depth, columns, transB, activations):
    w, bias = normal(depth, columns) / depth**0.5, normal(columns)
    stored = np.ascontiguousarray(w.T) if transB else w
    model, _ = node_model("Gemm", normal(1, depth), stored, bias, constant=[1, 2], transB=transB)
    with bfloat16_session(model) as session:
        for rows in [*range(1, 14), 49, 301]:
            x = normal(rows, depth)
            expected = exact_product(activations(x), rounded(w)) + bias
            assert_same(run(session, x0=x), expected, TOLERANCE)


def test_a_scale_a_residual_and_an_activation_follow_in_float32(activations):
    nodes = ["p = Gemm <transA = 1, alpha = 0.3> (x, w)", "sum = Add (p, r)", "y = Tanh (sum)"]
    w, x, r = normal(800, 70) / 28, normal(800, 19), normal(19, 70)
    with bfloat16_session(model_of(nodes, {"x": x, "r": r}, w=w)) as session:
        expected = np.tanh(0.3 * exact_product(activations(x).T, rounded(w)) + r)
        assert_same(run(session, x=x, r=r), expected, TOLERANCE)


@pytest.mark.parametrize("equation", [None, "bij,bjk->bik"])
def test_products_of_two_activations(equation, activations):
    attributes = {"equation": equation} if equation else {}
    op = "Einsum" if equation else "MatMul"
    with bfloat16_session(node_model(op, normal(1, 1, 1), normal(1, 1, 1), **attributes)[0]) as s:
        for batch, depth, columns in product([1, 9], [31, 32, 35, 773], [19, 64, 67]):
            a, b = normal(batch, 21, depth), normal(batch, depth, columns) / depth**0.5
            expected = exact_product(*((a, b) if depth < 32 else map(activations, (a, b))))
            assert_same(run(s, x0=a, x1=b), expected, TOLERANCE)


def test_rounding_is_to_nearest_and_even_and_keeps_what_is_not_finite(activations):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-23, -(1 + 2**-8), 2 - 2**-9, 3e38, 1e-37]
    low_nan = np.uint32(0x7F800001).view(np.float32)  # Cutting off its end would leave infinity.
    x = np.zeros((len(ties) + 3, 33), np.float32)
    x[:, -1] = np.concatenate([np.float32([*ties, np.inf, -np.inf]), [low_nan]])
    model, _ = node_model("MatMul", x, np.ones((33, 16), np.float32), constant=[1])
    with bfloat16_session(model) as session, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(session, x0=x)[:, 0], activations(x)[:, -1])


@pytest.mark.parametrize(
    ("op", "x", "w", "attributes"),
    [
        ("Conv", (2, 40, 9, 7), (24, 40, 1, 1), {}),
        ("Conv", (1, 33, 9, 7), (24, 33, 1, 1), {"strides": [2, 2]}),
        ("Conv", (1, 3, 23, 19), (17, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
        ("Conv", (2, 6, 9, 11), (16, 6, 3, 3), {"pads": [1] * 4}),
        ("Conv", (2, 100, 13, 12), (70, 100, 3, 3), {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
        ("Conv", (1, 64, 9, 8), (128, 8, 3, 3), {"group": 8, "pads": [1] * 4}),
        ("Conv", (2, 24, 9, 8), (32, 12, 2, 3), {"group": 2, "dilations": [2, 2]}),
        ("Conv", (1, 36, 700), (20, 36, 5), {"dilations": [3], "pads": [6, 6]}),
        ("Conv", (1, 260, 90), (80, 260, 7), {}),
        ("Conv", (1, 131, 90), (20, 131, 7), {"dilations": [2]}),
        ("Conv", (1, 8, 4, 5, 6), (16, 8, 2, 2, 2), {}),
        ("ConvTranspose", (1, 35, 50), (35, 5, 4), {"strides": [2]}),
    ],
)
def test_convolutions(op, x, w, attributes, activations):
    x, w = normal(*x), normal(*w) / math.prod(w[1:]) ** 0.5
    (expected,) = run_onnxruntime(*node_model(op, activations(x), rounded(w), **attributes))
    model, _ = node_model(op, x, w, constant=[1], **attributes)
    with bfloat16_session(model, optimize=False) as session:  # So without Winograd's method.
        assert_same(run(session, x0=x), expected, TOLERANCE)


@pytest.mark.parametrize("causal", [0, 1])
def test_attention(causal, activations):
    """The weights are rounded after the softmax, where a tie may fall either way."""
    q = normal(1, 2, 1, 1)
    with bfloat16_session(node_model("Attention", q, q, q, is_causal=causal, opset=23)[0]) as s:
        for length, size in [(33, 32), (70, 35), (803, 64)]:
            q, k, v = (normal(1, 2, length, size, seed=seed) for seed in range(3))
            scores = exact_product(activations(q), activations(k).swapaxes(2, 3)) / size**0.5
            weights = np.exp(scores) * (np.tri(length) if causal else 1)
            weights = (weights / weights.sum(-1, keepdims=True)).astype(np.float32)
            expected = exact_product(activations(weights), activations(v))
            error = np.linalg.norm(run(s, x0=q, x1=k, x2=v) - expected) / np.linalg.norm(expected)
            assert error < 1e-4
