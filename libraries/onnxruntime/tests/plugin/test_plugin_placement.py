"""Who runs each node. onnxruntime runs a model rightly even if it has dropped every claim.

A `FallbackWarning` is an error here, so no node of a group has gone to epkit's other providers.
"""

import random

import numpy as np
import onnx
import pytest

import epkit_toolkit as toolkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import sdk
from libraries.onnxruntime.tests.plugin.hosting import (
    THEIR_CPU,
    assert_same_as_alone,
    inside,
    needs_many_graphs,
    placed,
    ran,
    release,
)

X = {"x": floats(-1, 2, -3, 4)}
SQUARE = {"x": floats(-1, 2, -3, 4, 5, -6).reshape(2, 3)}


def check(plug, chip, text, feeds, groups, theirs="", opset=18):
    plug(chip=chip)
    proto = model(text, opset) if isinstance(text, str) else text
    session = inside(proto, "chip")
    assert_same_as_alone(session, proto, feeds)
    expected = {"chip": groups, THEIR_CPU: [theirs] if theirs else []}
    assert placed(session) == {name: each for name, each in expected.items() if each}
    return session


def test_a_path_through_onnxruntime_splits_a_group(plug):
    chip = Host(["Relu", "Add"])
    text = "g (float[4] x) => (float[4] y) { a = Relu(x)  b = Neg(a)  y = Add(a, b) }"
    check(plug, chip, text, X, ["Add", "Relu"], "Neg")
    assert ran(chip) == ["Add", "Relu"]


def test_folded_nodes_go_with_their_neighbours(plug):
    chip = Host(["Relu", "Reshape"])
    text = """g (float[2,3] x) => (float[3,2] y) <int64[2] order = {1, 0}> {
        a = Relu(x)  s = Shape(a)  t = Gather(s, order)  y = Reshape(a, t) }"""
    check(plug, chip, text, SQUARE, ["Gather Relu Reshape Shape"])
    assert ran(chip) == ["Relu Reshape"]


def test_a_path_that_folding_hides_still_splits_a_group(plug):
    """To epkit, nothing lies between Relu and Reshape."""
    chip = Host(["Relu", "Reshape"])
    text = """g (float[2,3] x) => (float[3,2] y, float[3,2] b) {
        a = Relu(x)  b = Transpose(a)  s = Shape(b)  y = Reshape(a, s) }"""
    check(plug, chip, text, SQUARE, ["Relu", "Reshape Shape"], "Transpose")


def test_a_folded_value_is_an_output_and_a_constant_of_another_group(plug):
    chip = Host(["Relu", "Reshape"])
    text = """g (float[2,3] x) => (float[2,3] y, int64[2] s) {
        a = Relu(x)  s = Shape(a)  r = Reshape(a, s)  b = Neg(r)  y = Reshape(b, s) }"""
    check(plug, chip, text, SQUARE, ["Relu Reshape Shape", "Reshape"], "Neg")
    assert all(len(partition.inputs) == 1 for partition in chip.compiled)


def test_a_shape_that_is_only_partly_folded_stays_with_onnxruntime(plug):
    """Both groups read a fixed size from it, and the first could not give the whole shape."""
    chip = Host(["Relu", "Reshape"])
    text = """g (float[n,3] x) => (float[?,3] y) <int64[1] one = {1}, int64[1] rest = {-1}> {
        a = Relu(x)  s = Shape(a)
        c = Gather(s, one)  t = Concat<axis = 0>(rest, c)  r = Reshape(a, t)  b = Neg(r)
        d = Gather(s, one)  u = Concat<axis = 0>(rest, d)  y = Reshape(b, u) }"""
    groups = ["Concat Gather Reshape", "Concat Gather Reshape", "Relu"]
    check(plug, chip, text, SQUARE, groups, "Neg Shape")


def test_a_group_keeps_the_sizes_that_came_from_outside_it(plug):
    class NeedsChannels(Host):
        def judge(self, graph, node):
            if node.op == "Relu" and node.inputs[0].shape[-1] != 3:
                return sdk.Refusal(node, "the channels are not known")
            return super().judge(graph, node)

    chip = NeedsChannels(["Relu", "Reshape"])
    text = """g (float[n,3] x) => (float[?,3] y) { s = Shape(x)  r = Reshape(x, s)  y = Relu(r) }"""
    check(plug, chip, text, SQUARE, ["Relu Reshape"], "Shape")
    assert ran(chip) == ["Relu Reshape"]


def test_stale_declared_shapes_are_not_believed(plug):
    text = "g (float[n] x) => (float[m] y) <float[1] a> { a = Neg(x)  y = Relu(a) }"
    check(plug, Host(["Relu"]), text, X, ["Relu"], "Neg")


def test_shape_arithmetic_goes_with_a_provider_that_has_the_trait(plug):
    chip = Accelerator(["Relu", "Reshape"], host_shape_arithmetic=True)
    text = """g (float[n,m] x) => (float[m,n] y) <int64[2] order = {1, 0}> {
        a = Relu(x)  s = Shape(a)  t = Gather(s, order)  y = Reshape(a, t) }"""
    check(plug, chip, text, SQUARE, ["Gather Relu Reshape Shape"])
    assert ran(chip) == ["Relu Reshape"]


def test_a_decomposed_node_is_claimed_whole(plug):
    class Decomposing(Host):
        @sdk.hookimpl
        def epkit_decompose(self, node):
            return toolkit.decompose(node)

    chip = Decomposing(["Add", "Identity"])
    check(plug, chip, "g (float[4] x) => (float[4] y) { y = Sum(x, x, x) }", X, ["Sum"])
    assert ran(chip) == ["Add Add"]


SOFTMAX = "g (float[4] x) => (float[4] y) { a = Exp(x)  y = Softmax(a) }"


def test_a_function_body_is_claimed_whole(plug):
    kernels = {
        "Div": np.divide,
        "ReduceMax": lambda x, axes: x.max(tuple(axes), keepdims=True),
        "ReduceSum": lambda x, axes: x.sum(tuple(axes), keepdims=True),
    }
    chip = Host(kernels=kernels)
    check(plug, chip, SOFTMAX, X, ["Exp Softmax"])
    assert ran(chip) == ["Div Exp Exp ReduceMax ReduceSum Sub"]


def test_a_part_of_a_function_body_is_not_claimed(plug):
    chip = Host(["Exp", "Sub"])
    check(plug, chip, SOFTMAX, X, ["Exp"], "Softmax")
    assert ran(chip) == ["Exp"]


def test_the_models_own_functions_are_claimed_once_inlined(plug, read_log):
    chip = Host(["Relu", "Add"])
    text = """g (float[4] x) => (float[4] y) { a = test.Twice(x)  y = Neg(a) }
        <domain: "test", opset_import: ["": 18]> Twice (p) => (q) { r = Relu(p)  q = Add(r, r) }"""
    check(plug, chip, text, X, ["Add Relu"], "Neg")
    assert ran(chip) == ["Add Relu"]
    assert "took none" not in read_log()


def test_nodes_that_were_claimed_together_stay_together(plug):
    class Pairing(Host):
        def answer(self, graph, nodes):
            pair = [node for node in nodes if node.op in ("Relu", "Abs")]
            singles = [sdk.Claim(node) for node in nodes if node.op == "Add"]
            return [sdk.Claim(*pair), *singles] if len(pair) == 2 else singles

    text = """g (float[4] x) => (float[4] y) {
        a = Relu(x)  b = Abs(a)  c = Neg(a)  y = Add(b, c) }"""
    check(plug, Pairing(), text, X, ["Abs Relu", "Add"], "Neg")


def test_a_veto_leaves_the_nodes_to_onnxruntime(plug):
    class Choosy(Host):
        @sdk.hookimpl
        def epkit_veto(self, partition):
            return "too small" if len(partition.nodes) < 2 else None

    text = "g (float[4] x) => (float[4] y) { a = Relu(x)  b = Neg(a)  c = Abs(b)  y = Relu(c) }"
    check(plug, Choosy(["Relu", "Abs"]), text, X, ["Abs Relu"], "Neg Relu")


BRANCHES = """g (float[4] x, bool c) => (float[4] y) <float[4] w = {1, 2, 3, 4}> {
    a = Relu(x)
    b = If(c) <then_branch = t () => (float[4] p) { p = Add(a, w) },
               else_branch = e () => (float[4] q) { n = Neg(a)  q = Relu(n) }>
    y = Add(a, b) }"""


@pytest.mark.parametrize("condition", [True, False])
def test_onnxruntime_drives_control_flow_and_the_provider_has_the_bodies(plug, condition):
    chip, feeds = Host(["Relu", "Add"]), X | {"c": np.array(condition)}
    if release() < (1, 25):
        check(plug, chip, BRANCHES, feeds, ["Add", "Relu"], "Add If Neg Relu")
    else:
        check(plug, chip, BRANCHES, feeds, ["Add", "Add", "Relu", "Relu"], "If Neg")
    assert chip.counts["run"] == (2 if release() < (1, 25) else 3)


def test_a_loops_value_may_outgrow_its_declared_shape(plug):
    needs_many_graphs()
    chip = Host(["Relu"])
    text = """g (float[4] x) => (float[n] y) <int64 count = {3}, bool go = {1}> {
        y = Loop(count, go, x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[?] w) {
            d = Identity(c)  r = Relu(v)  w = Concat<axis = 0>(r, r) }> }"""
    check(plug, chip, text, X, ["Relu"], "Concat Identity Loop")
    assert chip.counts["run"] == 3


@pytest.mark.parametrize("nested", [False, True])
def test_a_body_is_claimed_only_after_onnxruntime_has_inlined_its_node(plug, nested):
    needs_many_graphs()
    chip = Host(["Relu"])
    plug(chip=chip)
    branches = """If(c) <then_branch = t () => (float[4] p) { p = Relu(v) },
                         else_branch = e () => (float[4] q) { q = Neg(v) }>"""
    proto = model(f"""g (seq(float[4]) s, bool c) => (seq(float[4]) y) {{
        y = SequenceMap(s) <body = b (float[4] v) => (float[4] w) {{
            w = {branches if nested else "Relu(v)"} }}> }}""")
    feeds = {"s": [X["x"], -X["x"]], "c": np.array(True)}
    assert_same_as_alone(inside(proto, "chip"), proto, feeds)
    assert chip.counts["run"] == 2


def test_what_onnxruntime_inlines_for_lack_of_a_kernel_is_offered_again(plug):
    chip = Host(["Relu", "Add", "Mul"])
    plug(chip=chip)
    proto = model(BRANCHES.replace("y = Add(a, b)", "y = Mish(b)"))
    session = inside(proto, "chip")
    assert_same_as_alone(session, proto, X | {"c": np.array(True)})
    assert ran(chip) == (["Relu"] if release() < (1, 25) else ["Add", "Mul", "Relu", "Relu"])


def test_each_of_several_providers_gets_what_the_earlier_ones_left(plug):
    first, second = Host(["Relu"]), Host(["Relu", "Add", "Abs"])
    plug(first=first, second=second)
    proto = model("""g (float[4] x) => (float[4] y) {
        a = Abs(x)  b = Relu(a)  c = Add(a, b)  d = Relu(c)  y = Neg(d) }""")
    session = inside(proto, "first", "second")
    assert_same_as_alone(session, proto, X)
    expected = {"first": ["Relu", "Relu"], "second": ["Abs", "Add"], THEIR_CPU: ["Neg"]}
    assert placed(session) == expected
    assert (ran(first), ran(second)) == (expected["first"], expected["second"])


def test_a_sequence_may_live_within_a_group_but_not_leave_it(plug, read_log):
    plug("cpu")
    inner = model("""g (float[4] x) => (float[8] y) {
        s = SequenceConstruct(x, x)  y = ConcatFromSequence<axis = 0>(s) }""")
    session = inside(inner, "cpu")
    assert_same_as_alone(session, inner, X)
    assert placed(session) == {"cpu": ["ConcatFromSequence SequenceConstruct"]}

    outer = model("""g (float[4] x, seq(float[4]) given) => (seq(float[4]) t) {
        a = Relu(x)  s = SequenceInsert(given, a)  t = SequenceInsert(s, a) }""")
    session = inside(outer, "cpu", severity=1)
    assert_same_as_alone(session, outer, X | {"given": [X["x"]]})
    assert placed(session) == {"cpu": ["Relu"], THEIR_CPU: ["SequenceInsert SequenceInsert"]}
    assert "only tensors can cross" in read_log()


def test_an_unknown_rank_is_not_taken_for_a_scalar(plug):
    chip = Host(["Relu"])
    session = check(plug, chip, "g (float[] x) => (float[] y) { y = Relu(x) }", SQUARE, ["Relu"])
    assert chip.compiled[0].inputs[0].shape is None
    assert session.run(None, X)[0].tolist() == [0, 2, 0, 4]


def test_an_overridable_initializer_stays_an_input(plug):
    chip = Host(["Add"])
    proto = model("g (float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(floats(1, 1, 1, 1), "w"))
    session = check(plug, chip, proto, X, ["Add"])
    assert session.run(None, X | {"w": X["x"]})[0].tolist() == [-2, 4, -6, 8]


def test_an_attribute_that_cannot_be_read_leaves_its_node(plug):
    text = """g (float[4] x) => (float[4] y, bool has) {
        o = Optional<type = float[4]>()  has = OptionalHasElement(o)  y = Relu(x) }"""
    check(plug, Host(["Relu"]), text, X, ["Relu"], "Optional OptionalHasElement")


def test_an_operator_that_epkit_finds_fault_with_is_left_to_onnxruntime(plug):
    class Doubting(Host):
        @sdk.hookimpl
        def epkit_infer(self, node):
            if node.domain == "com.microsoft":
                raise sdk.InvalidModel("it is not as I know it")

    proto = model("""g (float[4] x) => (float[4] y) {
        a = com.microsoft.Gelu(x)  b = Relu(a)  y = com.microsoft.Gelu(b) }""")
    proto.opset_import.add(domain="com.microsoft", version=1)
    check(plug, Doubting(["Relu", "com.microsoft.Gelu"]), proto, X, ["Relu"], "Gelu Gelu")


def test_nodes_without_a_name_and_nodes_whose_results_nobody_reads(plug):
    text = "g (float[4] x) => (float[4] y) { y = Relu(x)  a = Relu(x)  b = Neg(y) }"
    check(plug, Host(["Relu"]), text, X, ["Neg Relu Relu"])


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_lose_no_claim(plug, seed):
    chance, names, lines = random.Random(seed), ["x"], []
    for number in range(24):
        a, b = chance.choice(names[-4:]), chance.choice(names)
        lines.append(
            chance.choice(
                [
                    f"v{number} = Relu({a})",
                    f"v{number} = Neg({a})",
                    f"v{number} = Add({a}, {b})",
                    f"s{number} = Shape({b})  v{number} = Reshape({a}, s{number})",
                ]
            )
        )
        names.append(f"v{number}")
    dims = "2,3" if seed % 2 else "n,3"
    text = (
        f"g (float[{dims}] x) => (float[?,3] y) {{ {' '.join(lines)} y = Sum({', '.join(names)}) }}"
    )
    chip, proto = Host(["Relu", "Add", "Reshape"]), model(text)
    plug(chip=chip)
    session = inside(proto, "chip")
    assert_same_as_alone(session, proto, SQUARE)
    wanted = sorted(node.op_type for node in proto.graph.node if node.op_type in chip.ops)
    assert sorted(" ".join(ran(chip)).split()) == wanted
    assert chip.counts["run"] == len(placed(session)["chip"])
