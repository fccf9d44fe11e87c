"""Each pattern is fused when it is there, and left alone when something only looks like it."""

import re

import numpy as np
import pytest
from cpu_testing import check_rewrite, normal, text_model

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float zero = {0}, float root2 = {1.4142135}, float cubic = {0.044715},
    float slope = {0.7978846}, float eps = {0.001}, float[1,1,1,1] deep = {0.5},
    float[4] w = {1, 2, 3, 4}, float[2,1,1,4] wide = {1, 2, 3, 4, 5, 6, 7, 8}>"""


def kernels_for(body, outputs="y", x="float[N,4,4] x", dtype=np.float32):
    declared = ", ".join(f"float {name}" for name in outputs.split())
    graph = f"g ({x}) => ({declared}) {CONSTANTS} {{ {body} }}"
    if dtype is np.float64:
        graph = graph.replace("float", "double")
    return check_rewrite(text_model(graph, 17), {"x": normal(3, 4, 4, dtype=dtype)})


LAYER_NORM = """
    m = ReduceMean <axes = [-1]> (x)  d = Sub (x, m)  s = Pow (d, two)
    v = ReduceMean <axes = [-1]> (s)  e = Add (v, eps)  r = Sqrt (e)  n = Div (d, r)
    t = Mul (n, w)  y = Add (t, w)"""
ERF_GELU = "a = Div (x, root2)  b = Erf (a)  c = Add (b, one)  d = Mul (x, c)  y = Mul (d, half)"
TANH_GELU = """
    p = Pow (x, three)  q = Mul (p, cubic)  r = Add (x, q)  a = Mul (r, slope)  b = Tanh (a)
    c = Add (b, one)  h = Mul (x, half)  y = Mul (h, c)"""
SWISH = "a = Mul (x, three)  b = Sigmoid (a)  y = Mul (b, x)"


def edited(body, old, new):
    assert old in body
    return body.replace(old, new)


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        (LAYER_NORM, ["LayerNormalization"]),
        (edited(LAYER_NORM, "[-1]", "[1, 2]"), ["LayerNormalization"]),
        (edited(LAYER_NORM, "Pow (d, two)", "Mul (d, d)"), ["LayerNormalization"]),
        (
            edited(LAYER_NORM, "n = Div (d, r)", "f = Sub (x, m) n = Div (f, r)"),
            ["LayerNormalization"],
        ),
        (
            edited(LAYER_NORM, "n = Div (d, r)", "i = Div (one, r) n = Mul (d, i)"),
            ["LayerNormalization"],
        ),
        (edited(LAYER_NORM, "Mul (n, w)", "Mul (n, wide)"), ["LayerNormalization", "Mul", "Add"]),
        (edited(LAYER_NORM, "Sub (x, m)", "Sub (m, x)"), ["ReduceMean", "Sub", "RMSNormalization"]),
        (ERF_GELU, ["Activate"]),
        (
            edited(ERF_GELU, "Mul (x, c)  y = Mul (d, half)", "Div (c, two) y = Mul (x, d)"),
            ["Activate"],
        ),
        (TANH_GELU, ["Activate"]),
        (edited(TANH_GELU, "p = Pow (x, three)", "o = Mul (x, x) p = Mul (o, x)"), ["Activate"]),
        (SWISH, ["Activate"]),
        ("a = Mul (x, half)  y = Max (a, x)", ["Activate"]),
    ],
)
def test_patterns_are_fused(body, kernels):
    assert kernels_for(body) == kernels


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[-1]", "[1]"),
        ("[-1]> (s)", "[0, 2]> (s)"),
        ("Pow (d, two)", "Pow (d, zero)"),
        ("Pow (d, two)", "Mul (x, x)"),
        ("Add (v, eps)", "Add (v, w)"),
        ("Add (v, eps)", "Add (v, deep)"),
        ("Div (d, r)", "Div (x, r)"),
        ("Div (d, r)", "Div (r, d)"),
    ],
)
def test_layer_norm_near_misses(old, new):
    assert not any(
        "Normalization" in kernel for kernel in kernels_for(edited(LAYER_NORM, old, new))
    )


@pytest.mark.parametrize(
    "body",
    [
        edited(ERF_GELU, "Div (x, root2)", "Mul (x, root2)"),
        edited(ERF_GELU, "Div (x, root2)", "Div (root2, x)"),
        edited(ERF_GELU, "Add (b, one)", "Add (b, two)"),
        edited(ERF_GELU, "Mul (x, c)", "Mul (a, c)"),
        edited(ERF_GELU, "Mul (x, c)", "Div (x, c)").replace("root2", "three"),
        edited(ERF_GELU, "Mul (d, half)", "Mul (d, deep)"),
        edited(ERF_GELU, "Mul (d, half)", "Div (d, half)"),
        edited(TANH_GELU, "Pow (x, three)", "Pow (x, two)"),
        edited(TANH_GELU, "Mul (p, cubic)", "Mul (p, eps)"),
        edited(SWISH, "Mul (x, three)", "Add (x, three)"),
        edited(SWISH, "Mul (x, three)", "Mul (x, w)"),
    ],
)
def test_gate_near_misses(body):
    assert len(kernels_for(body)) > 2


@pytest.mark.parametrize(("body", "inner"), [(LAYER_NORM, "r"), (ERF_GELU, "c"), (SWISH, "b")])
def test_a_value_that_is_read_elsewhere_blocks_fusion(body, inner):
    assert len(kernels_for(body, outputs=f"y {inner}")) > 2
    assert len(kernels_for(f"{body} z = Neg ({inner})", outputs="y z")) > 3


@pytest.mark.parametrize("body", [LAYER_NORM, SWISH])
def test_doubles_are_not_fused(body):
    assert len(kernels_for(body, dtype=np.float64)) > 2


ATTENTION = """
    qt = Transpose <perm = [0, 2, 1, 3]> (q)  kt = Transpose <perm = [0, 2, 3, 1]> (k)
    vt = Transpose <perm = [0, 2, 1, 3]> (v)  s = MatMul (qt, kt)  t = Div (s, three)
    u = Add (t, mask)  p = Softmax <axis = -1> (u)  o = MatMul (p, vt)
    y = Transpose <perm = [0, 2, 1, 3]> (o)"""


def attention_kernels(body=ATTENTION, outputs="float y", mask=None, **shapes):
    shapes = {"q": (2, 7, 3, 5), "k": (2, 7, 3, 5), "v": (2, 7, 3, 7)} | shapes
    feeds = {name: normal(*shape, seed=ord(name)) for name, shape in shapes.items()}
    feeds["mask"] = normal(2, 1, 1, shapes["v"][1]) if mask is None else mask
    inputs = ", ".join(f"float[{','.join('?' * a.ndim)}] {name}" for name, a in feeds.items())
    graph = f"g ({inputs.replace('[]', '')}) => ({outputs}) {CONSTANTS} {{ {body} }}"
    return check_rewrite(text_model(graph, 17), feeds)


@pytest.mark.parametrize("queries", [1, 3, 4, 13, 150])
@pytest.mark.parametrize(("keys", "size"), [(1, 1), (9, 16), (70, 33), (400, 64)])
def test_attention_at_tile_edges(queries, keys, size):
    shapes = {"q": (2, queries, 3, size), "k": (2, keys, 3, size), "v": (2, keys, 3, size + 1)}
    assert attention_kernels(**shapes) == ["Attend"]


@pytest.mark.parametrize(
    "changes",
    [
        {"k": (1, 7, 1, 5), "v": (2, 7, 1, 4)},
        {"q": (1, 1, 1, 5), "mask": normal(2, 3, 6, 7)},
        {"k": (2, 1, 3, 5)},
        {"mask": normal(7, 1)},
        {"mask": normal()},
    ],
)
def test_attention_broadcasts_like_its_parts(changes):
    assert attention_kernels(**changes) == ["Attend"]


def test_attention_keeps_a_guard_against_masked_rows():
    mask = np.where(np.arange(7)[:, None] == 2, -np.inf, normal(7, 7)).astype(np.float32)
    guard = "n = IsNaN (p)  g = Where (n, zero, p)  o = MatMul (g, vt)"
    assert attention_kernels(edited(ATTENTION, "o = MatMul (p, vt)", guard), mask=mask) == [
        "Attend"
    ]


def test_attention_with_other_transposes():
    body = edited(ATTENTION, "[0, 2, 1, 3]> (v)", "[0, 2, 3, 1]> (v)")
    body = edited(body, "[0, 2, 1, 3]> (o)", "[0, 3, 1, 2]> (o)")
    assert attention_kernels(body) == ["Attend", "Transpose"]


@pytest.mark.parametrize(
    "changes",
    [
        {"body": edited(ATTENTION, "axis = -1", "axis = 2")},
        {"body": edited(ATTENTION, "MatMul (p, vt)", "MatMul (vt, p)")},
        {"body": edited(ATTENTION, "Div (s, three)", "Div (three, s)")},
        {"body": edited(ATTENTION, "Div (s, three)", "Div (s, mask)")},
        {"outputs": "float y, float p"},
        {"body": edited(ATTENTION, "MatMul (p, vt)", "MatMul (p, s)")},
        {"body": edited(ATTENTION, "MatMul (p, vt)", "MatMul (p, t)")},
        {"body": edited(ATTENTION, "MatMul (p, vt)", "MatMul (p, u)")},
        {"body": edited(ATTENTION, "Add (t, mask)", "Add (t, t)")},
        {"body": edited(ATTENTION, "Add (t, mask)", "Add (t, s)")},
    ],
)
def test_attention_near_misses(changes):
    assert "Attend" not in attention_kernels(**changes)


@pytest.mark.parametrize(
    "body",
    [LAYER_NORM, ERF_GELU, TANH_GELU, SWISH, ATTENTION],
    ids=["norm", "erf", "tanh", "swish", "attention"],
)
def test_each_inner_value_may_be_observed(body):
    """By the graph's caller, by another node, and by nothing but the body of an If."""
    first = "q" if body is ATTENTION else "x"
    for value in set(re.findall(r"(\w+) = [A-Z]", body)) - {"y"}:
        branch = f"branch () => (float inner) {{ inner = Neg ({value}) }}"
        choice = f"""
            total = ReduceSum <keepdims = 0> ({first})  positive = Greater (total, zero)
            z = If (positive) <then_branch = {branch}, else_branch = {branch}>"""
        for reader, output in (("", value), (f"z = Neg ({value})", "z"), (choice, "z")):
            if body is ATTENTION:
                attention_kernels(f"{body} {reader}", f"float y, float {output}")
            else:
                kernels_for(f"{body} {reader}", f"y {output}")
