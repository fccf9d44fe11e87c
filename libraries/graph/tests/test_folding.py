"""What is computed ahead of time, and what must not be."""

import numpy as np
import pytest

from epkit.errors import InvalidInput
from epkit_graph.infer import folding
from epkit_graph.ir.limits import SMALL_FOLD_BYTES
from libraries.graph.tests.models import evaluate, operators, refined

LARGE = np.ones(SMALL_FOLD_BYTES, np.float16)


def forbidden(node, graph):
    raise AssertionError(f"{node} was evaluated")


def test_constants_fold_through_chains_and_dead_nodes_go():
    text = """g (float[2] x) => (float[2] y, float[2] b) {
        a = Neg (w)
        b = Mul (a, a)
        unused = Abs (x)
        y = Add (x, b)
    }"""
    graph = refined(text, w=np.float32([2, 3]))
    assert operators(graph) == ["Add"]
    assert graph.outputs[1] is graph.nodes[0].inputs[1]
    assert (graph.outputs[1].name, graph.outputs[1].constant.tolist()) == ("b", [4, 9])
    assert operators(refined(text, evaluate=None, w=np.float32([2, 3]))) == ["Neg", "Mul", "Add"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Gather (s, last)", 5),
        ("y = Shape <start = 1> (x)", [3, 5]),
        ("y = Slice (s, one, three)", [3, 5]),
        ("y = Size (s)", 3),
        ("m = Mul (s, three)\n y = Gather (m, one)", [9]),
        ("y = Gather (s, zero)", None),
        ("y = Gather (s, three)", None),
        ("y = Size (x)", None),
        ("d = Div (s, zero)\n y = Gather (d, one)", None),
        ("m = Mul (s, huge)\n y = Gather (m, one)", None),
        ("b = Cast <to = 9> (s)\n i = Cast <to = 7> (b)\n y = Gather (i, one)", None),
    ],
)
def test_the_static_part_of_a_shape_folds(nodes, expected):
    text = f"g (float[n,3,5] x) => (int64 y) {{ s = Shape (x)\n {nodes} }}"
    graph = refined(text, evaluate=None, zero=[0], one=[1], three=[3], last=-1, huge=[2**62])
    result = graph.outputs[0].constant
    assert (None if result is None else result.tolist()) == expected


@pytest.mark.parametrize(
    "node",
    [
        "DequantizeLinear (q, s)",
        "QuantizeLinear (s, s)",
        "RandomUniform <shape = [1]> ()",
        "RandomNormalLike (s)",
        "Bernoulli (s)",
        "Dropout (s, s, yes)",
        "local.Mystery (s)",
        "Neg (overridable)",
        "Cast <to = 1> (large)",
        "Concat <axis = 0> (large, large)",
        "Expand (s, huge)",
        "ConstantOfShape (huge)",
        "Tile (huge, huge)",
        "Range (s, far, s)",
        "StringConcat (words, words)",
    ],
)
def test_what_is_never_evaluated(node):
    graph = refined(
        f"g (float overridable) => (float y) {{ y = {node} }}",
        20,
        evaluate=forbidden,
        q=np.int8([1]),
        s=np.float32(0.5),
        far=np.float32(1e12),
        yes=True,
        overridable=np.float32(1),
        large=LARGE,
        huge=[2**30],
        words=np.array(["a"], object),
    )
    assert len(graph.nodes) == 1


def test_large_weights_fold_when_they_do_not_grow():
    graph = refined("g () => (float y) { y = Neg (w) }", w=LARGE)
    np.testing.assert_array_equal(graph.outputs[0].constant, -LARGE)


def test_folding_stops_at_the_total_limit(monkeypatch):
    monkeypatch.setattr(folding, "MAX_TOTAL_FOLD_BYTES", 2 * LARGE.astype(np.float32).nbytes)
    graph = refined("g () => (float y) { a = Neg (w)\n b = Abs (a)\n y = Sign (b) }", w=LARGE)
    assert operators(graph) == ["Sign"]


@pytest.mark.parametrize("node", ["Identity (w)", "Cast <to = 10> (w)", "Unsqueeze (w, zero)"])
def test_a_renamed_weight_is_not_copied(node):
    text = f"g () => (float y, float w) {{ y = {node} }}"
    renamed, weight = refined(text, evaluate=forbidden, w=LARGE, zero=[0]).outputs
    assert renamed.name == "y"
    assert np.shares_memory(renamed.constant, weight.constant)


def fail(node, graph):
    raise InvalidInput("no")


@pytest.mark.parametrize(
    "evaluator",
    [fail, lambda *_: None, lambda *_: [np.float64([1, 2])], lambda *_: [np.float32([1])]],
    ids=["raises", "declines", "wrong type", "wrong shape"],
)
def test_a_fold_that_fails_is_left_to_the_run(evaluator):
    graph = refined("g () => (float y) { y = Neg (w) }", evaluate=evaluator, w=np.float32([1, 2]))
    assert operators(graph) == ["Neg"]


def test_bodies_are_folded_and_capture_only_what_they_still_need():
    graph = refined(
        """g (bool c, float[2] x, float[3] other) => (float y) {
            p = Abs (other)
            y = If (c) <
                then_branch = a () => (float t) { k = Neg (w)\n t = Add (x, k) },
                else_branch = b () => (float e) { s = Shape (p)\n e = Cast <to = 1> (s) }>
        }""",
        w=np.float32(2),
    )
    [node] = graph.nodes
    assert node.captures == (graph.inputs[1],)
    assert [operators(body) for body in node.bodies()] == [["Add"], []]


@pytest.mark.parametrize(("size", "expected"), [(1, ["Neg", "Identity"]), (2, ["Identity"])])
def test_an_if_with_a_known_condition_gives_way_to_its_branch(size, expected):
    text = f"""g (float[{size}] x) => (float y) {{
        n = Size (x)
        c = Equal (n, one)
        y = If (c) <then_branch = a () => (float t) {{ t = Neg (x) }},
                    else_branch = b () => (float x) {{}}>
    }}"""
    graph = refined(text, evaluate=evaluate, one=1)
    assert operators(graph) == expected
    assert (graph.outputs[0].name, graph.nodes[-1].origin) == ("y", "If_0")
