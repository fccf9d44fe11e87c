"""What a provider is offered, what is declined, and what the user sees."""

import dataclasses

import numpy as np
import onnx
import pytest
from cpu_testing import assert_same, node_model, normal, run_onnxruntime, text_model

import epkit
import epkit_primitive
import epkit_toolkit as toolkit
from epkit import sdk
from epkit_graph.infer.refine import refine
from epkit_graph.load.model import load_model
from libraries.toolkit.tests.decompositions.microsoft_cases import group_query, random_bytes
from libraries.toolkit.tests.decompositions.support import Stepwise, ints, run_on
from tests import meanings

STEP = group_query(1, [6], 9, pairs=8)


def only_node(model):
    (node,) = refine(load_model(model.SerializeToString()).graph).nodes
    return node


class Exporting(Stepwise):
    """Has some operators besides the primitives, and hands its partitions to onnxruntime."""

    def __init__(self, *ops):
        self.ops, self.models = ops, []

    @sdk.hookimpl
    def epkit_capability(self, nodes):
        for node in nodes:
            reason = None if node.op in self.ops else toolkit.why_not_primitive(node)
            yield sdk.Refusal(node, reason) if reason else sdk.Claim(node)

    @sdk.hookimpl
    def epkit_compile(self, partition):
        model, names = toolkit.to_onnx(partition), [value.name for value in partition.inputs]
        self.models.append(model)
        return lambda inputs, context: run_onnxruntime(model, dict(zip(names, inputs, strict=True)))


def test_the_example_has_exactly_the_primitives():
    assert epkit_primitive.TABLE.ops == sorted(toolkit.PRIMITIVES)
    assert len(toolkit.PRIMITIVES) <= 25


def test_a_provider_keeps_the_operators_that_it_has(register):
    register("exporting", provider := Exporting("Softmax", "RotaryEmbedding"))
    model, feeds = STEP.model(static=False)
    assert_same(run_on("exporting", model, feeds), run_onnxruntime(model, feeds))
    ops = [node.op_type for node in provider.models[0].graph.node]
    assert (ops.count("Softmax"), ops.count("RotaryEmbedding"), ops.count("Exp")) == (1, 2, 0)


def test_placement_profiles_and_errors_name_the_models_node():
    model, feeds = STEP.model(static=False)
    model.graph.node[0].name = "attend"
    with epkit.InferenceSession(model, providers=["stepwise"], strict=True) as session:
        assert {node.origin for node in session.placement.nodes} == {"attend"}
        with session.profile() as profile:
            session.run(None, feeds)
        spans = [event["args"] for event in profile.events if event.get("cat") == "Node"]
        assert {name for span in spans for name in span["nodes"]} == {"attend"}
        for last_key in (6, -1, -3):
            with pytest.raises(epkit.InvalidInput) as raised:
                session.run(None, feeds | {"x5": np.int32([last_key])})
            assert raised.value.node == "attend"


def test_fixed_shapes_leave_no_shape_arithmetic():
    """The position in a shared cache stays an input, so one plan serves every step."""
    step = STEP._replace(options=STEP.options | {"constant": (6, 7, 8)})
    model, _ = step.model(static=True)
    with epkit.InferenceSession(model, providers=["stepwise"], strict=True) as session:
        assert {node.op for node in session.placement.nodes} <= toolkit.PRIMITIVES.keys()
        assert not any(node.on_host for node in session.placement.nodes)


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("GatherElements", (normal(2, 3), ints(3)[None]), {"axis": 1}),
        ("GatherND", (normal(2, 3), ints(0, -4)), {"constant": [1]}),
        ("ReverseSequence", (normal(2, 1), ints(-1)), {}),
        ("Mod", (ints(1), ints(0)), {}),
        ("Split", (normal(5), ints(2, 2)), {"outputs": 2, "constant": [1]}),
        ("TensorScatter", (normal(1, 3, 2), normal(1, 2, 2), ints(2)), {"opset": 24}),
    ],
)
def test_inputs_out_of_range_stay_errors(op, inputs, options):
    with pytest.raises(epkit.InvalidInput):
        run_on("stepwise", *node_model(op, *inputs, **options))


@pytest.mark.parametrize(
    "change",
    [
        lambda node: {"attributes": {**node.attributes, "novelty": 0}},
        lambda node: {"attributes": {**node.attributes, "sliding_window_cache": 1}},
        lambda node: {"inputs": (*node.inputs, *[None] * 8, node.inputs[0])},
        lambda node: {"outputs": (*node.outputs, sdk.Value("scores", node.outputs[1].type))},
        lambda node: {"inputs": (sdk.Value("untyped"), *node.inputs[1:])},
    ],
    ids=["attribute", "feature", "input", "output", "type"],
)
def test_what_a_rule_does_not_know_is_not_rewritten(change):
    node = only_node(STEP.model(static=True)[0])
    assert toolkit.decompose(node) is not None
    assert toolkit.decompose(dataclasses.replace(node, **change(node))) is None


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("SpaceToDepth", (normal(1, 1, 2, 2),), {"blocksize": 2**62}),
        ("Slice", (normal(2), *[np.zeros((2, 0), np.int64)] * 4), {}),
        ("Expand", (normal(2), np.int64(2)), {}),
        ("Transpose", (normal(2, 2),), {"perm": [-1, 0]}),
        ("DequantizeLinear", (np.int8([1]), np.float32(1)), {"block_size": -3}),
    ],
)
def test_an_invalid_node_is_left_to_others(op, inputs, options):
    node = only_node(node_model(op, *inputs, **options)[0])
    assert toolkit.why_not_primitive(node)
    assert toolkit.decompose(node) is None


def test_a_later_version_is_neither_primitive_nor_rewritten():
    for op, is_primitive in (("Exp", True), ("Relu", False)):
        node = only_node(node_model(op, normal(2))[0])
        assert (toolkit.why_not_primitive(node) is None) is is_primitive
        assert (toolkit.decompose(node) is None) is is_primitive
        later = dataclasses.replace(node, version=30)
        assert toolkit.why_not_primitive(later)
        assert toolkit.decompose(later) is None


@pytest.mark.parametrize("case", meanings.CASES, ids=str)
def test_the_edges_of_meaning_are_right_or_refused(case):
    refused = ("Roi", "Scatter", "with indices", "QLinearAveragePool", "QAttention", "QGemm")
    refused += ("MatMulIntegerToFloat", "DynamicQuantizeMatMul")
    meanings.check(case, "stepwise", static=True, refused=refused)


def test_4_bit_weights_are_unpacked_only_when_they_are_read():
    weights, reads = random_bytes(4096, 128, 16), []
    inputs = normal(1, 4096), weights, normal(4096, 128)
    model, _ = node_model("com.microsoft.MatMulNBits", *inputs, K=4096, N=4096, block_size=32)
    node = only_node(model)
    fixed = sdk.TensorType(sdk.DataType.UINT8, weights.shape)
    lazy = sdk.Value("weights", fixed, lambda: reads.append(1) or weights)
    body = toolkit.decompose(
        dataclasses.replace(node, inputs=(node.inputs[0], lazy, node.inputs[2]))
    )
    constants = [
        value for each in refine(body).nodes for value in each.reads() if value.is_constant
    ]
    assert not reads
    assert max(value.constant.nbytes for value in constants) == 2 * weights.nbytes


def test_a_folded_result_is_still_written():
    model = text_model("""g (float[2] x) => (float[2] y) <int8[2] w = {3, -4}, float s = {0.5}> {
        weights = DequantizeLinear (w, s)  y = Add (x, weights) }""")
    assert run_on("stepwise", model, {"x": np.float32([1, 1])})[0].tolist() == [2.5, -1]


def test_a_provider_that_lacks_range_and_the_trait_is_not_led_in_circles(register):
    class Plain(Exporting):
        epkit_describe = None

    register("plain", Plain("Shape"))
    model, feeds = node_model("Range", *ints(0, 5, 1))
    with epkit.InferenceSession(model, providers=["plain", "cpu"]) as session:
        assert session.run(None, feeds)[0].tolist() == [0, 1, 2, 3, 4]


def test_a_large_mask_is_filled_by_the_provider():
    model = text_model("""g (float[n] x) => (bool[n, n] y) {
        n = Shape (x)  both = Concat <axis = 0> (n, n)
        y = ConstantOfShape <value = bool[1] {1}> (both) }""")
    (y,) = run_on("stepwise", model, {"x": normal(4097)})
    assert y.shape == (4097, 4097)


def test_arithmetic_in_a_type_that_numpy_lacks_is_not_left_to_the_host():
    model = text_model("""g (float[m, n] x) => (float[1] y) {
        m = Shape <end = 1> (x)  n = Shape <start = 1> (x)
        a = Cast <to = 16> (m)  b = Cast <to = 16> (n)  c = Div (a, b)  y = Cast <to = 1> (c) }""")
    assert run_on("stepwise", model, {"x": normal(3, 2)})[0].tolist() == [1.5]


def test_old_nodes_are_exported_in_the_opset_of_the_new_ones(register):
    register("exporting", provider := Exporting("Unsqueeze", "ReduceMean", "Split", "Clip"))
    graph = """g (float[n, 4] x) => (float[1, n, 1] y) {
        a = Unsqueeze <axes = [0]> (x)  b = Clip <min = -0.5> (a)  c, d = Split <axis = 2> (b)
        e = Greater (c, d)  f = Cast <to = 1> (e)  g = Flatten <axis = 2> (f)
        h = Add (g, d)  y = ReduceMean <axes = [2]> (h) }"""
    model, feeds = text_model(graph, opset=9), {"x": normal(3, 4)}
    assert_same(run_on("exporting", model, feeds), run_onnxruntime(model, feeds))
    onnx.checker.check_model(provider.models[0], full_check=True)
    assert provider.models[0].opset_import[0].version == 25


@pytest.mark.parametrize(("op", "opset"), [("Resize", 10), ("Upsample", 9)])
def test_an_old_node_whose_meaning_changed_is_not_exported(register, op, opset):
    register("exporting", Exporting(op))
    graph = f"g (float[2, 2] x, float[2] s) => (y) {{ a = {op} (x, s)  y = Flatten (a) }}"
    with pytest.raises(epkit.FallbackError, match=f"{op}-{opset} cannot be written"):
        epkit.InferenceSession(text_model(graph, opset), providers=["exporting"], strict=True)
