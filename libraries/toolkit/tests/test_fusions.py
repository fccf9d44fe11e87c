"""What `find_fusions` offers a provider, and what `find_patterns` keeps giving."""

import numpy as np
import onnx.parser
import pytest

import epkit
from core.tests.support import Host, model, registered
from epkit.sdk.toolkit import Fusion, find_fusions, find_patterns

OPSET = 24
CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float zero = {0}, float six = {6}, float root2 = {1.4142135}, float eps = {0.001},
    float minus = {-0.5}, int64[1] last = {-1}, float[4] w = {1, 2, 3, 4}>"""

GELU = "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)"
SWISH = "a = Mul(x, three) b = Sigmoid(a) y = Mul(b, x)"
HARD_SWISH = "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)"
LEAKY_RELU = "a = Mul(half, x) y = Max(x, a)"
ROOT = "s = Pow({0}, two) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) n = Div({0}, r)"
CENTERED = "m = ReduceMean(x, last) d = Sub(x, m) " + ROOT.format("d")
UNCENTERED = ROOT.format("x")
ATTENTION = "s = MatMul(x, x) p = Softmax<axis = -1>(s) y = MatMul(p, x)"

STANDARD = [
    (GELU, "Gelu"),
    (SWISH, "Swish"),
    (HARD_SWISH, "HardSwish"),
    ("a = HardSigmoid<alpha = 0.16666667>(x) b = Identity(x) y = Mul(a, b)", "HardSwish"),
    (LEAKY_RELU, "LeakyRelu"),
    ("a = Mul(x, half) y = Max(a, x)", "LeakyRelu"),
    (f"{CENTERED} y = Mul(n, w)", "LayerNormalization"),
    (f"{CENTERED} t = Mul(n, w) y = Add(t, w)", "LayerNormalization"),
    (f"{UNCENTERED} y = Mul(n, w)", "RMSNormalization"),
]


def model_of(body):
    return model(f"g (float[2,3,4,4] x) => (float[2,3,4,4] y) {CONSTANTS} {{ {body} }}", OPSET)


def graph_of(body):
    source = model_of(body)
    with registered(host=(host := Host([node.op_type for node in source.graph.node]))):
        epkit.InferenceSession(source, providers=["host"]).close()
    return host.compiled[-1]


def offered(body):
    return [each.replacement.op for each in find_fusions(graph_of(body), lambda node: True)]


@pytest.mark.parametrize(("body", "op"), STANDARD)
def test_a_replacement_is_a_valid_node_that_computes_the_same(body, op):
    (fusion,) = find_fusions(graph_of(body), lambda node: True)
    node = fusion.replacement
    assert isinstance(fusion, Fusion)
    assert (node.op, node.outputs) == (op, (fusion.output,))
    schema = onnx.defs.get_schema(op, OPSET)
    assert (node.version, set(node.attributes)) == (schema.since_version, set(schema.attributes))

    replaced = model_of("y = Identity(x)")
    inputs = [value.name for value in node.inputs]
    replaced.graph.node[0].CopyFrom(onnx.helper.make_node(op, inputs, ["y"], **node.attributes))
    feeds = {"x": 3 * np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)}
    actual, expected = (
        epkit.InferenceSession(each, providers=["reference"]).run(None, feeds)[0]
        for each in (replaced, model_of(body))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (f"{CENTERED} y = Neg(n)", "epkit.fused.Normalization"),
        (f"{UNCENTERED} t = Mul(n, w) y = Add(t, w)", "epkit.fused.Normalization"),
        (ATTENTION, "epkit.fused.Attention"),
    ],
)
def test_what_onnx_cannot_express_is_not_offered_as_an_onnx_operator(body, op):
    assert offered(body) == [op]


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, two) y = Max(x, a)",
        "a = Mul(x, minus) y = Max(x, a)",
        "a = Mul(x, zero) y = Max(x, a)",
        "a = Mul(x, w) y = Max(x, a)",
        "a = Mul(x, half) b = Neg(x) y = Max(b, a)",
        "a = Mul(x, half) y = Max(x, a, one)",
        "a = Mul(x, half) b = Max(x, a) y = Add(a, b)",
        "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) d = Div(c, six) y = Add(d, c)",
    ],
)
def test_look_alikes_are_not_offered(body):
    assert offered(body) == []


def test_a_sum_that_others_read_stays_outside_a_hard_swish():
    body = HARD_SWISH.replace("y = Div(c, six)", "d = Div(c, six) y = Sub(d, a)")
    (fusion,) = find_fusions(graph_of(body), lambda node: True)
    assert sorted(node.op for node in fusion.nodes) == ["Clip", "Div", "Mul"]


def test_a_refused_fusion_leaves_its_nodes_to_others():
    """The GELU's last product also scales the query, so only one of the two can have it."""
    body = GELU.replace("y =", "q =") + " " + ATTENTION.replace("MatMul(x, x)", "MatMul(q, x)")
    graph = graph_of(body)
    assert offered(body) == ["Gelu"]
    (fusion,) = find_fusions(graph, lambda node: node.op != "Gelu")
    assert fusion.replacement.op == "epkit.fused.Attention"
    assert list(find_fusions(graph, lambda node: False)) == []


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        (GELU, ["GeluMatch"]),
        (SWISH, ["SwishMatch"]),
        (f"{CENTERED} y = Neg(n)", ["LayerNormMatch"]),
        (ATTENTION, ["AttentionMatch"]),
        (HARD_SWISH, []),
        (LEAKY_RELU, []),
    ],
)
def test_find_patterns_gives_only_its_released_kinds(body, kinds):
    assert [type(match).__name__ for match in find_patterns(graph_of(body))] == kinds


def test_a_model_cannot_use_the_operators_of_fusions():
    source = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "epkit.fused": 1]>
        g (float[4] x) => (float[4] y) { y = epkit.fused.Normalization(x) }""")
    with pytest.raises(epkit.errors.Error, match=r"no kernel for epkit\.fused\.Normalization"):
        epkit.InferenceSession(source, providers=["cpu"])
