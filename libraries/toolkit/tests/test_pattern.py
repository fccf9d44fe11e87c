"""An author's own patterns: what they match, and the near misses that they must not."""

import numpy as np
import pytest

import epkit
from epkit.sdk import DataType
from epkit_toolkit import Capture, Op, Pattern, SupportTable
from libraries.toolkit.tests.tabled import Tabled, graph_of, noise, session_on

CONSTANTS = """<float[2,2] w = {1, 2, 3, 4}, float[2] b = {1, -9}, float tenth = {0.1},
    float[1,1] wide = {0.1}, float[1,1,1] wider = {0.1}, int64[1] last = {-1}, float six = {6}>"""

PRODUCT = Op("MatMul", "x", Capture("weights", constant=True, ranks=2))
BIASED = Op("Add", PRODUCT, Capture("bias", constant=True), optional=True, name="add")
DENSE = Op(["Relu", "LeakyRelu"], BIASED, attributes=["alpha"], optional=True, name="last")


def text_of(body, outputs="y"):
    return f"g (float[2,2] x, float[2,2] z) => ({outputs}) {CONSTANTS} {{ {body} }}"


def matches(result, body, outputs="y", opset=21, **arguments):
    graph = graph_of(text_of(body, outputs), opset)
    return list(Pattern("chip.Fused", result, opset=21, **arguments).find(graph, graph.nodes))


def groups(*arguments, **keywords):
    return [" ".join(node.op for node in match.nodes) for match in matches(*arguments, **keywords)]


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("p = MatMul(x, w) s = Add(p, b) y = Relu(s)", "y", ["MatMul Add Relu"]),
        ("p = MatMul(x, w) s = Add(b, p) y = Relu(s)", "y", ["MatMul Add Relu"]),
        ("p = MatMul(x, w) y = Relu(p)", "y", ["MatMul Relu"]),
        ("p = MatMul(x, w) i = Identity(p) y = Relu(i)", "y", ["MatMul Identity Relu"]),
        ("p = MatMul(x, w) y = Add(p, z)", "y", ["MatMul"]),
        ("p = MatMul(w, x) y = Relu(p)", "y", []),
        ("p = MatMul(x, b) y = Relu(p)", "y", []),
        ("p = MatMul(x, w) s = Add(p, b) y = Relu(s)", "y, s", ["MatMul Add"]),
        ("p = MatMul(x, w) s = Add(p, b) y = Relu(s) n = Neg(p)", "y, n", ["MatMul"]),
        ("p = MatMul(x, w) y = Relu(p) n = Shape(p)", "y, n", ["MatMul Relu"]),  # It is folded.
        ("p = MatMul(x, w) r = Relu(p) y = MatMul(r, w)", "y", ["MatMul", "MatMul Relu"]),
    ],
)
def test_the_largest_group_that_nothing_else_looks_into_matches(body, outputs, expected):
    assert groups(DENSE, body, outputs) == expected


def test_a_reader_inside_a_body_counts():
    branch = "b () => (r) { r = Neg(p) }"
    body = f"""p = MatMul(x, w) y = Relu(p) m = ReduceMax<keepdims = 0>(z) c = Less(m, six)
        n = If<then_branch = {branch}, else_branch = {branch}>(c)"""
    assert groups(DENSE, body, "y, n") == ["MatMul"]


def test_the_replacement_has_the_captures_and_says_what_matched():
    (match,) = matches(DENSE, "p = MatMul(x, w) y = LeakyRelu<alpha = 0.5>(p)")
    node = match.replacement
    assert [value and value.name for value in node.inputs] == ["x", "w", None]
    assert node.attributes == {"last": "LeakyRelu", "last_alpha": 0.5}
    assert (node.op, node.outputs, set(match.named)) == ("chip.Fused", (match.output,), {"last"})
    assert (match.claim.nodes, match.claim.tag) == (match.nodes, node)


DIFFERENCE = Op("Sub", "x", "y")
MEAN = Op("ReduceMean", "x", (-1,))


@pytest.mark.parametrize(
    ("result", "hit", "misses"),
    [
        (
            Op("Mul", "x", Op("Sigmoid", "x")),
            "s = Sigmoid(x) y = Mul(s, x)",
            ["s = Sigmoid(z) y = Mul(s, x)"],
        ),
        (
            Op("Mul", DIFFERENCE, DIFFERENCE),
            "d = Sub(x, z) y = Mul(d, d)",
            ["d = Sub(x, z) e = Sub(z, x) y = Mul(d, e)"],
        ),
        (Op("Mul", Op("Neg", "x"), "y"), "n = Neg(x) y = Mul(n, z)", ["n = Neg(x) y = Mul(n, n)"]),
        (
            Op("Div", "x", 0.1),
            "y = Div(x, wide)",
            ["y = Div(tenth, x)", "y = Div(x, six)", "y = Div(x, wider)"],
        ),
        (
            Op("Clip", "x", None, 6),
            'y = Clip(x, "", six)',
            ["y = Clip(x, tenth, six)", "y = Clip(x)"],
        ),
        (
            Op("Clip", "x", Capture("low", optional=True)),
            "y = Clip(x)",
            ["y = Clip(x, tenth, six)"],
        ),
        (
            MEAN,
            "y = ReduceMean(x, last)",
            ["y = ReduceMean<keepdims = 0>(x, last)", "y = ReduceMean(x)"],
        ),
        (Op("Gelu", "x"), "y = Gelu(x)", ['y = Gelu<approximate = "tanh">(x)']),
        (
            Op("Softmax", "x", attributes={"axis": 0}),
            "y = Softmax<axis = 0>(x)",
            ["y = Softmax(x)"],
        ),
        (
            Op("Neg", Capture("x", types=[DataType.FLOAT])),
            "y = Neg(x)",
            ["c = Cast<to = 7>(x) y = Neg(c)"],
        ),
        (
            Op("Neg", Op("Dropout", "x")),
            "d, m = Dropout(x) y = Neg(d)",
            ["d, m = Dropout(x) n = Neg(d) y = Where(m, n, x)"],
        ),
        (
            Op("Elu", Op("Elu", "x", attributes=["alpha"]), attributes=["alpha"]),
            "e = Elu<alpha = 2.0>(x) y = Elu<alpha = 2.0>(e)",
            ["e = Elu<alpha = 2.0>(x) y = Elu(e)"],
        ),
    ],
)
def test_near_misses_do_not_match(result, hit, misses):
    assert len(matches(result, hit)) == 1
    assert [miss for miss in misses if matches(result, miss)] == []


def test_versions():
    assert matches(MEAN, "y = ReduceMean<axes = [-1]>(x)", opset=13)
    assert not matches(
        Op("Softmax", "x", attributes=["axis"]), "y = Softmax<axis = 0>(x)", opset=11
    )
    assert not matches(Op("Elu", "x"), "y = Elu(x)", opset=22)


def test_matches_are_among_the_nodes_on_offer_and_do_not_overlap():
    graph = graph_of(text_of("a = Neg(x) c = Neg(a) d = Neg(c) e = Neg(d) y = Neg(e)"))
    twice = Pattern("chip.Twice", Op("Neg", Op("Neg", "x")), opset=21)
    nodes = graph.nodes
    assert [match.nodes for match in twice.find(graph, nodes)] == [nodes[3:], nodes[1:3]]
    assert [match.nodes for match in twice.find(graph, nodes[:3] + nodes[4:])] == [nodes[1:3]]


def test_a_condition_falls_back_to_a_smaller_match():
    body = "p = MatMul(x, w) s = Add(p, six) y = Relu(s)"

    def has_a_row_as_bias(match):
        return "bias" not in match.values or match.values["bias"].rank == 1

    assert groups(DENSE, body, where=has_a_row_as_bias) == ["MatMul"]


def test_mistakes_in_a_pattern_are_named():
    with pytest.raises(ValueError, match="needs a name"):
        Op("Relu", "x", optional=True)
    with pytest.raises(ValueError, match="needs a domain"):
        Pattern("Dense", DENSE, opset=21)
    with pytest.raises(ValueError, match="has Rleu, which"):
        matches(Op("Rleu", "x"), "y = Relu(x)")
    with pytest.raises(ValueError, match="no attribute 'dim'"):
        matches(Op("Softmax", "x", attributes=["dim"]), "y = Relu(x)")
    pattern = Pattern("chip.Dense", DENSE, opset=21)
    with pytest.raises(TypeError, match="must take the attribute 'last_alpha'"):
        SupportTable(opset=21).add(pattern, lambda x, w, b=None, *, add, last: x)
    with pytest.raises(TypeError, match="gives its kernel no attribute 'alpha'"):
        SupportTable(opset=21).add(pattern, lambda *inputs, add, last, last_alpha, alpha: 0)
    with pytest.raises(TypeError, match="must take the inputs x, weights, bias"):
        SupportTable(opset=21).add(pattern, lambda x, w, *, add, last, last_alpha: x)


def test_a_model_cannot_use_a_patterns_operator():
    table = SupportTable(opset=21)
    table.add(Pattern("test.Twice", Op("Neg", Op("Neg", "x")), opset=21), lambda x: x)
    (node,) = graph_of(text_of("y = test.Twice(x)")).nodes
    assert "stands for a fused group" in table.refusal(node)


@pytest.mark.filterwarnings("ignore:provider 'tabled' took none")
def test_a_table_claims_and_runs_its_pattern_unless_optimization_is_off():
    table = SupportTable(opset=21)

    @table.kernel(Pattern("chip.Dense", DENSE, opset=21))
    def dense(x, weights, bias=None, *, add, last, last_alpha=0):
        y = x @ weights + (bias if add else 0)
        return np.where(y < 0, last_alpha * y, y) if last else y

    text = text_of("p = MatMul(x, w) s = Add(b, p) r = Relu(s) q = MatMul(r, w) y = LeakyRelu(q)")
    plain = epkit.SessionOptions()
    plain.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    feeds, results = {"x": noise(2, 2), "z": noise(2, 2)}, []
    for options, counts in ((plain, {"cpu": 5}), (None, {"tabled": 5}), (None, {"tabled": 5})):
        with session_on(provider := Tabled(table), text, sess_options=options) as session:
            assert session.placement.counts == counts
            results += session.run(None, feeds)
    assert len(provider.loaded[0].steps) == 2
    np.testing.assert_allclose(results[1:], results[:1] * 2, rtol=1e-6)
    assert r"fuses `Relu\|LeakyRelu?(Add?(MatMul(x, weights), bias))`" in table.markdown()
