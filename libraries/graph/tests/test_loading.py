"""What loading makes of a model's structure, and what it refuses."""

import numpy as np
import onnx
import pytest
from onnx import helper

from epkit.errors import InvalidModel
from epkit_graph.infer.refine import refine
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.ir.types import DataType, TensorType
from epkit_graph.load.model import load_model
from libraries.graph.tests.models import nested_ifs, operators, parse


def load(text, opset=18, **initializers):
    return load_model(parse(text, opset, **initializers))


def test_nodes_are_sorted_by_what_their_bodies_read_too():
    graph = load("""g (bool c, float[1] x) => (float[1] y) {
        y = If (c) <then_branch = a () => (float[1] t) { t = Neg (late) },
                    else_branch = b () => (float[1] x) {}>
        late = Abs (early)
        early = Relu (x)
    }""").graph
    assert operators(graph) == ["Relu", "Abs", "If"]
    assert [value.name for value in graph.nodes[2].captures] == ["late", "x"]


def test_a_long_reversed_chain_needs_no_recursion():
    model = parse("g (float[1] v0) => (float[1] v5000) {}")
    for index in reversed(range(5000)):
        model.graph.node.add(op_type="Neg", input=[f"v{index}"], output=[f"v{index + 1}"])
    graph = refine(load_model(model).graph)
    assert [node.outputs[0].name for node in graph.nodes] == [f"v{i + 1}" for i in range(5000)]


def test_names_become_unique_and_given_ones_are_kept():
    model = parse("""g (bool c, float[1] x) => (float[1] z) {
        y = If (c) <then_branch = a () => (float[1] t) { t = Neg (x) },
                    else_branch = b () => (float[1] t) { t = Neg (x) }>
        u = Neg (y)
        t = Neg (u)
        z = Neg (t)
    }""")
    for node, name in zip(model.graph.node, ["twice", "", "twice", "Neg_0"], strict=True):
        node.name = name
    graph = load_model(model).graph
    nodes = [*graph.nodes, *(body.nodes[0] for body in graph.nodes[0].bodies())]
    assert len({node.name for node in nodes}) == len({node.outputs[0].name for node in nodes}) == 6
    assert (graph.nodes[0].name, graph.nodes[3].name) == ("twice", "Neg_0")
    assert graph.nodes[2].outputs[0].name == "t"


def test_attributes_have_the_defaults_of_their_version():
    text = "g (float[2,2] x) => (float[2,2] y) { y = Softmax (x) }"
    old, new = (load(text, opset).graph.nodes[0] for opset in (12, 18))
    assert (old.version, dict(old.attributes)) == (11, {"axis": 1})
    assert (new.version, dict(new.attributes)) == (13, {"axis": -1})


def test_stamps_from_the_future_and_aliases_do_not_matter():
    model = parse("g (float[1] x) => (float[1] y) { y = Relu (x) }", 999, ir_version=99)
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    [node] = load_model(model).graph.nodes
    assert (node.op, node.version) == ("Relu", onnx.defs.get_schema("Relu").since_version)


def test_an_operator_that_onnx_lacks_is_not_invalid():
    text = "g (float[4] x) => (float[4] y) { y = LayerNormalization <axis = 0> (x, x) }"
    [node] = load(text, 12).graph.nodes
    assert (node.version, node.attributes["axis"], node.attributes["stash_type"]) == (12, 0, 1)


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("value_int = 3", np.int64(3)),
        ("value_floats = [0.5, 2.0]", np.float32([0.5, 2])),
        ('value_strings = ["a"]', np.array(["a"], object)),
        ("value = int32[1,2] {4, 5}", np.int32([[4, 5]])),
    ],
)
def test_constant_nodes_become_constants(attribute, expected):
    graph = load(f"g () => (float y) {{ y = Constant <{attribute}> () }}").graph
    assert graph.nodes == ()
    np.testing.assert_array_equal(graph.outputs[0].constant, expected, strict=True)


def test_listed_initializers_are_overridable_from_ir_4_on():
    text = "g (float[1] x, float[1] w) => (float[1] y) { y = Add (x, w) }"
    old, new = (load_model(parse(text, 8, ir, w=np.float32([2]))) for ir in (3, 4))
    assert ([value.name for value in old.graph.inputs], old.defaults) == (["x"], {})
    assert old.graph.nodes[0].inputs[1].is_constant
    assert not new.graph.inputs[1].is_constant
    assert new.defaults["w"].constant.tolist() == [2]


def test_of_two_initializers_with_one_name_the_later_counts():
    model = parse("g (float[1] w) => (float[1] w) {}", w=np.float32([1]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "w"))
    assert load_model(model).defaults["w"].constant.tolist() == [2]


def test_negative_sizes_mean_any():
    model = parse("g (float[1,2] x) => (float[1,2] x) {}")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    assert load_model(model).graph.inputs[0].shape == (None, 2)


@pytest.mark.parametrize(
    ("declared", "reported"),
    [("[rows,?]", ("rows", 3)), ("[?,k]", ("n", 3)), ("[7,3]", (7, 3)), ("[5]", ("n", 3))],
)
def test_reported_outputs_merge_the_declared_with_the_inferred(declared, reported):
    model = load(f"g (float[n,3] x) => (float{declared} y) {{ y = Relu (x) }}")
    assert model.output_types(refine(model.graph)) == (TensorType(DataType.FLOAT, reported),)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg (b)\n b = Neg (a)\n y = Neg (b)", "cycle, through the values '[ab]', '[ab]'$"),
        ("y = Neg (y)", "cycle, through the values 'y'"),
        ("y = Neg (ghost)", "node 'Neg_0': the value 'ghost' is used, but nothing defines it"),
        ("z = Neg (x)", "'y' is used, but nothing defines it"),
        ("y = Neg (x)\n y = Abs (x)", "'y' is defined twice"),
        ("x = Constant <value_float = 1.0> ()", "'x' is defined twice"),
        ("y = Add (x)", "Add-14 takes 2 inputs, not 1"),
        ("y, z = Neg (x)", "Neg-13 takes 1 output, not 2"),
        ('y = Add (x, "")', "needs its input 'B'"),
        ('y = Concat <axis = 0> (x, "")', "needs its input 'inputs'"),
        ("y = Concat (x)", "needs the attribute 'axis'"),
        ("y = Concat <axis = 0.0> (x)", "'axis' of Concat-13 must be of type int, not float"),
        ("y = Concat <axis = 0, axis = 0> (x)", "given twice"),
        ("y = ReduceMean <axes = [0]> (x)", "ReduceMean-18 has no attribute 'axes'"),
        ("y = ReduceMean <keepdims = 2> (x)", "must be 0 or 1, not 2"),
        ("y, m, v = BatchNormalization (x, x, x, x, x)", "only with training_mode=1"),
        ("y = Constant ()", "exactly one value"),
        ("y = Add (x, i)", r"one type, not tensor\(float\) and tensor\(int64\)"),
        ("y = Sqrt (i)", r"does not take tensor\(int64\)"),
        ("y = Cast <to = 0> (x)", "node 'Cast_0': 0 is not the number of an element type"),
    ],
)
def test_invalid_nodes(nodes, message):
    with pytest.raises(InvalidModel, match=message):
        refine(load(f"g (float[1] x, int64[1] i) => (float[1] y) {{ {nodes} }}").graph)


def test_a_model_must_state_its_opset():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg (x) }")
    del model.opset_import[:]
    with pytest.raises(InvalidModel, match="which opset"):
        load_model(model)


def test_nesting_up_to_the_limit_loads():
    graph = refine(load_model(nested_ifs(MAX_NESTING).SerializeToString()).graph)
    assert graph.outputs[0].shape == (1,)


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 60])
@pytest.mark.parametrize("serialised", [False, True])
def test_nesting_past_the_limit_is_refused(depth, serialised):
    model = nested_ifs(depth)
    with pytest.raises(InvalidModel, match=f"deeper than the limit of {MAX_NESTING}"):
        load_model(model.SerializeToString() if serialised else model)


def test_metadata():
    model = parse("the_graph (float x) => (float x) {}")
    helper.set_model_props(model, {"labels": "cat,dog"})
    metadata = load_model(model).metadata
    assert (metadata.graph_name, metadata.custom_metadata_map) == (
        "the_graph",
        {"labels": "cat,dog"},
    )
