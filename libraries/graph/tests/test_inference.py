"""Inferred types and shapes are as full as rewrites need, and never wrong."""

import os

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st
from onnx import helper

from epkit.errors import InvalidModel
from epkit_graph.infer.refine import refine
from epkit_graph.ir.graph import Value
from epkit_graph.ir.types import DataType, SequenceType, TensorType
from epkit_graph.load.model import load_model
from libraries.graph.tests.models import operators, parse, refined

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SEEDED = settings(derandomize=True, deadline=None, max_examples=120)
CONSTANTS = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] any = {-1}>"


def shape_of(inputs, nodes, opset=18, **initializers):
    text = f"g ({inputs}) => (float[9,9,9,9,9,9] y) {CONSTANTS} {{ {nodes} }}"
    return refined(text, opset, **initializers).outputs[0].shape


def sizes(shape):
    return shape and tuple(dim if isinstance(dim, int) else None for dim in shape)


def test_declared_shapes_are_not_believed_but_declared_types_fill_in():
    graph = refined("""g (float[n,3] x) => (float[5] y, float[2] z) <int32[7] a, double[4] b> {
        a = Relu (x)
        y = Neg (a)
        b = local.Mystery (x)
        z = Neg (b)
    }""")
    assert [node.outputs[0].type for node in graph.nodes] == [
        *[TensorType(DataType.FLOAT, ("n", 3))] * 2,
        *[TensorType(DataType.DOUBLE)] * 2,
    ]


def test_unknown_operators_ask_infer():
    text = "g (float[n,3] x) => (float y) { a = Neg (x)\n b = local.Mystery (a)\n y = Neg (b) }"
    graph = refined(text, infer=lambda node: [TensorType(DataType.INT8, node.inputs[0].shape)])
    assert graph.outputs[0].type == TensorType(DataType.INT8, ("n", 3))


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("y = MatMul (x, x)", DataType.FLOAT),
        ("y = ArgMax <axis = 9> (x)", DataType.INT64),
        ("m = local.Mystery (x)\n y = Add (m, x)", DataType.FLOAT),
        ("m = local.Mystery (x)\n y = Less (m, m)", DataType.BOOL),
        ("m = local.Mystery (x)\n y = Cast <to = 3> (m)", DataType.INT8),
    ],
)
def test_element_types_survive_when_shapes_fail(nodes, dtype):
    graph = refined(f"g (float[2,3] x) => (string y) {{ {nodes} }}")
    assert graph.outputs[0].type == TensorType(dtype)


@pytest.mark.parametrize(
    ("source", "expected"), [("x", ("b", "s", 12, 32)), ("other", ("b", "s", None, 32))]
)
def test_heads_are_counted_only_if_the_sizes_are_truly_the_same(source, expected):
    nodes = f"""
        whole = Shape ({source})
        leading = Slice (whole, zero, two)
        target = Concat <axis = 0> (leading, any, head)
        h = MatMul (x, w)
        y = Reshape (h, target)"""
    inputs = "float[b,s,8] x, float[b,s,8] other"
    assert shape_of(inputs, nodes, w=np.ones((8, 384), "f"), head=np.int64([32])) == expected


def test_torchs_expand_idiom():
    nodes = """
        whole = Shape (x)
        batch = Gather (whole, zero)
        target = Concat <axis = 0> (batch, any, two)
        unset = Equal (target, any)
        filled = Where (unset, one, target)
        y = Expand (m, filled)"""
    assert shape_of("float[b,3] x, float[5,1] m", nodes) == ("b", 5, 2)


@pytest.mark.parametrize(
    ("inputs", "nodes", "expected"),
    [
        ("int64[3] s", "y = Reshape (x, s)", (None, None, None)),
        ("int64[k] s", "y = Reshape (x, s)", None),
        ("int64[1] s", "y = Slice (x, zero, s, one)", (2, None)),
        ("int64[1] s", "y = Slice (x, zero, one, s)", (None, None)),
        ("int64[1] s", "y = Unsqueeze (x, s)", (None, None, None)),
        ("int64[4] s", "y = Pad (x, s)", (None, None)),
        ("int64[2] s", "y, z = Split <axis = 1> (x, s)", (2, None)),
        ("float[n,1] s", "y = Squeeze (s)", None),
        ("float[1,n] s", 'y = Einsum <equation = "ij,ik->ikj"> (s, x)', (2, 3, None)),
        ("float[4,3,5] s", 'y = Einsum <equation = "...ab,...bc"> (x, s)', (4, 2, 5)),
        ("int64 s", "y = Reshape (x, two)", None),
    ],
)
def test_what_is_known_when_arguments_are_not(inputs, nodes, expected):
    assert sizes(shape_of(f"float[2,3] x, {inputs}", nodes)) == expected


def test_old_unsqueeze_with_negative_axes():
    assert shape_of("float[2,3] x", "y = Unsqueeze <axes = [-1, 0]> (x)", 9) == (1, 2, 3, 1)


@pytest.mark.parametrize(("scale", "size"), [(2, 20), (0.25, 2), (0.7, 7)])
def test_a_scaled_size_is_the_one_that_the_exporter_meant(scale, size):
    shape = shape_of("float[n,10] x", 'y = Resize (x, "", s)', s=np.float32([1, scale]))
    assert shape == ("n", size)


def test_a_scaled_size_is_exact_beyond_what_float32_can_count():
    shape = shape_of(f"float[{2**24 + 1}] x", 'y = Resize (x, "", s)', s=np.float32([3]))
    assert shape == (3 * 2**24 + 3,)


@pytest.mark.parametrize(
    ("past", "new", "joined"),
    [
        ("1,0,0", "n,4,t", (None, None, None)),
        ("1,0,0", "2,4,3", (2, 4, 3)),
        ("n,4,p", "n,h,3", (None, None, None)),
        ("n,4,p", "n,4,t", (None, 4, None)),
        ("n,4,2", "5,h,3", (5, 4, 5)),
    ],
)
def test_concat_trusts_only_inputs_that_cannot_be_skipped(past, new, joined):
    shape = shape_of(f"float[{past}] a, float[{new}] b", "y = Concat <axis = 2> (a, b)")
    assert sizes(shape) == joined


@pytest.mark.parametrize(
    ("inputs", "outputs", "shape"),
    [
        ("float[2,3,w] x, float[2,2,p,4] past", "y", (2, 3, None)),
        ("float[2,3,8] x, float[2,2,p,4] past", "y", (2, 3, 8)),
        ("float[2,3,8] x, float[2,2,p,4] past", "a, y, b", (2, 2, None, 4)),
        ("float[2,t,8] x, float[2,2,5,4] past", "a, b, c, y", (2, 2, None, None)),
        ("float[2,3,8] x, float[2,2,5,4] past", "a, b, c, y", (2, 2, 3, 8)),
    ],
)
def test_attention_takes_no_unknown_size_for_zero(inputs, outputs, shape):
    heads = "<q_num_heads = 2, kv_num_heads = 2>"
    assert (
        sizes(shape_of(inputs, f'{outputs} = Attention {heads} (x, x, x, "", past, past)', 23))
        == shape
    )


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("y = LayerNormalization (x, w)", ("n", 3, 8, 6)),
        ("a, b, y = LayerNormalization <axis = 2> (x, w)", ("n", 3, 1, 1)),
        ("a, y = SimplifiedLayerNormalization (x, w)", ("n", 3, 8, 1)),
        ("y = ImageScaler (x)", ("n", 3, 8, 6)),
        ("y = Crop <border = [1, 2, 0, 1]> (x)", ("n", 3, 5, 5)),
        ("y = Crop <border = [1, 2, 0, 1], scale = [2, 4]> (x)", ("n", 3, 2, 4)),
        ("y = DynamicSlice (x, zero, two, one)", ("n", 2, 8, 6)),
    ],
)
def test_operators_that_only_onnxruntime_defines_have_shapes(node, shape):
    assert shape_of("float[n,3,8,6] x, float[6] w", node, 9) == shape


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MaxPool <kernel_shape = [2, 2], strides = [0, 0]> (x)",
        "y = Conv <dilations = [-1, 1]> (x, x)",
        "y = Conv <pads = [1]> (x, x)",
        "y = SpaceToDepth <blocksize = 0> (x)",
        "y = DepthToSpace <blocksize = 4294967296> (x)",
        "y = Tile (x, huge)",
        "y = ConstantOfShape (huge)",
        "y = Transpose <perm = [0, 1, 2, 7]> (x)",
    ],
)
def test_wild_nodes_get_no_static_shape(nodes):
    shape = shape_of("float[1,4,4,4] x", nodes, huge=np.int64([2**62] * 4))
    assert shape is None or None in shape


def assert_shape_as_onnxruntime_computes(model, shape):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    [result] = session.run(None, {"x": np.ones(shape, np.float32)})
    assert refine(load_model(model).graph).outputs[0].shape == result.shape


@SEEDED
@given(
    op=st.sampled_from(["MaxPool", "AveragePool", "Conv", "ConvTranspose"]),
    opset=st.sampled_from([19, 22]),
    size=st.integers(7, 14),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 2),
    pads=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    ceil_mode=st.booleans(),
)
def test_window_counts(op, opset, size, kernel, stride, dilation, pads, ceil_mode):
    attributes = {"kernel_shape": [kernel], "strides": [stride], "dilations": [dilation]}
    attributes["pads"] = [pad % kernel for pad in pads]
    if "Pool" in op:
        attributes["ceil_mode"] = int(ceil_mode)
    text = f"g (float[1,1,{size}] x) => (float[a,b,c] y) {{}}"
    model = parse(text, opset, w=np.ones((1, 1, kernel), np.float32))
    inputs = ["x"] if "Pool" in op else ["x", "w"]
    model.graph.node.append(helper.make_node(op, inputs, ["y"], **attributes))
    assert_shape_as_onnxruntime_computes(model, (1, 1, size))


@SEEDED
@given(
    size=st.integers(1, 6),
    start=st.integers(-8, 8),
    end=st.integers(-8, 8) | st.sampled_from([-(2**63), 2**63 - 1]),
    step=st.sampled_from([-3, -1, 1, 2]),
)
def test_slice_lengths(size, start, end, step):
    assume(step > 0 or (start >= -size and end < 2**31))  # Left unknown: runtimes differ.
    text = f"g (float[{size}] x) => (float[n] y) {{ y = Slice (x, s, e, a, t) }}"
    model = parse(text, s=[start], e=[end], a=[0], t=[step])
    assert_shape_as_onnxruntime_computes(model, (size,))


@pytest.mark.parametrize(
    ("other", "expected"),
    [("Neg (x)", (2, 3)), ("Concat <axis = 0> (x, x)", (None, 3)), ("Unsqueeze (x, zero)", None)],
)
def test_if_gives_what_both_branches_share(other, expected):
    nodes = f"""y = If (c) <then_branch = a () => (float[2,3] t) {{ t = Abs (x) }},
                            else_branch = b () => (float[2,3] e) {{ e = {other} }}>"""
    assert shape_of("float[2,3] x, bool c", nodes) == expected


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("Add (v, x)", (2, 3)),
        ("Concat <axis = 0> (v, x)", (None, 3)),
        ("Unsqueeze (v, zero)", None),
    ],
)
def test_carried_values_may_change_shape(step, expected):
    graph = refined(f"""g (float[2,3] x, int64 n) => (float[2,3] y, int64[9,2] all) {CONSTANTS} {{
        y, all = Loop (n, "", x) <body = b (int64 i, bool c, float[2,3] v)
                                        => (bool c, float[2,3] u, int64[2] s) {{
            u = {step}
            s = Shape (v)
        }}>
    }}""")
    [body] = graph.nodes[0].bodies()
    assert graph.outputs[0].shape == body.inputs[2].shape == expected
    assert body.outputs[2].is_constant == (expected == (2, 3))
    assert graph.outputs[1].shape == (None, 2 if expected else None)


def test_a_shape_may_take_many_iterations_to_reach_a_carried_value():
    graph = refined("""g (float[2] x, int64 n) => (float[2] y) {
        y, q, r, s, t = Loop (n, "", x, x, x, x, x) <body = b (
            int64 i, bool go, float[2] a, float[2] b, float[2] c, float[2] d, float[2] e
        ) => (bool go, float[2] b, float[2] c, float[2] d, float[2] e, float[2] grown) {
            grown = Concat <axis = 0> (e, e)
        }>
    }""")
    assert graph.outputs[0].shape in (None, (None,))


def test_scan_slices_and_stacks():
    graph = refined("""g (float[3] s, float[3,n] x) => (float[1] last, float[1] all) {
        last, all = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            body = b (float[1] a, float[1] e) => (float[1] t, float[1] t) { t = Add (a, e) }> (s, x)
    }""")
    assert [value.shape for value in graph.outputs] == [(3,), (3, "n")]


def test_sequences_carry_element_types_but_no_shapes():
    graph = refined("""g (float[2] x, int64 i) => (float y, float s) {
        s = SequenceConstruct (x, x)
        y = SequenceAt (s, i)
    }""")
    element = TensorType(DataType.FLOAT)
    assert [value.type for value in graph.outputs] == [element, SequenceType(element)]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("If (c) <then_branch = a () => (float x) {}, else_branch = b () => (int64 n) {}>", "give"),
        ("If (c) <then_branch = a () => () {}, else_branch = b () => (float x) {}>", "1 outputs"),
        ("If (x) <then_branch = a () => (float x) {}, else_branch = b () => (float x) {}>", "cond"),
        ("Loop (n, c, x) <body = b (int64 i, bool d) => (bool d, float x) {}>", "have 3 inputs"),
        ("Loop (n, c, x) <body = b (int64 i, bool d, float v) => (bool d, int64 i) {}>", "carried"),
        ("Loop (n, c) <body = b (int64 i, bool d) => (float x, float x) {}>", "must be a bool"),
        ("Scan <num_scan_inputs = 5, body = b (float v) => (float v) {}> (x)", "num_scan_inputs"),
    ],
)
def test_bodies_must_fit_their_node(nodes, message):
    with pytest.raises(InvalidModel, match=message):
        refined(f"g (float[1] x, bool c, int64 n) => (float y) {{ y = {nodes} }}")


def test_specialising_on_shapes_and_contents():
    general = refined(f"""g (float[n,m] x, int64[1] count) => (float[a,b] y) {CONSTANTS} {{
        shape = Shape (x)
        rows = Gather (shape, zero)
        target = Concat <axis = 0> (count, rows, any)
        y = Reshape (x, target)
    }}""")
    x, count = general.inputs
    special = refine(
        general,
        input_types={x: TensorType(DataType.FLOAT, (4, 6))},
        constants={count: Value.of("count", np.int64([2]))},
    )
    assert operators(special) == ["Reshape"]
    assert special.nodes[0].name == general.nodes[-1].name
    assert [value.name for value in special.inputs] == ["x"]
    assert (special.outputs[0].name, special.outputs[0].shape) == ("y", (2, 4, 3))
