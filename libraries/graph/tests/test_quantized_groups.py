import math

import pytest

from core.tests.support import model
from epkit.sdk.toolkit import find_quantized_groups
from epkit_graph.infer.refine import refine
from epkit_graph.load.model import load_model

CONSTANTS = """<float s = {0.5}, uint8 z = {3}, float[2] pair = {1, 2}, float[3] triple = {1, 2, 3},
    float[2,1] blocks = {1, 2}, int8[2,3] m = {1, 2, 3, 4, 5, 6},
    float low = {0}, float high = {6}>"""


def groups_of(body, outputs="y"):
    text = f"g (uint8[N,2] x, float free) => ({outputs}) {CONSTANTS} {{ {body} }}"
    return list(find_quantized_groups(refine(load_model(model(text, 21)).graph)))


def operators(group):
    return [node.op.removesuffix("Linear") for node in group.nodes]


PRODUCT = "a = DequantizeLinear (x, s, z)  w = DequantizeLinear (m, triple)  c = MatMul (a, w)"


def test_a_group_describes_its_tensors():
    (group,) = groups_of(f"{PRODUCT}  d = Clip (c, low, high)  y = QuantizeLinear (d, s, z)")
    assert operators(group) == ["Dequantize", "Dequantize", "MatMul", "Clip", "Quantize"]
    x, weights = group.inputs
    assert (x.codes.name, x.scale.constant, x.zero_point.constant, x.axis) == ("x", 0.5, 3, None)
    assert (weights.zero_point, weights.axis, weights.block_size) == (None, 1, 0)
    assert (group.clip, group.result.codes.name, group.output.name) == ((0, 6), "y", "y")


def test_relu_is_a_clip():
    (group,) = groups_of(f"{PRODUCT}  d = Relu (c)  y = QuantizeLinear (d, s)")
    assert group.clip == (0, math.inf)


@pytest.mark.parametrize(
    ("ending", "outputs"),
    [
        ("y = QuantizeLinear (c, s)", "y, c"),
        ("y = QuantizeLinear (c, s)  other = Neg (c)", "y, other"),
        ("y = QuantizeLinear (c, free)", "y"),
        ("y = Relu (c)", "y"),
        ("d = Relu (c)  y = QuantizeLinear (d, s)", "y, d"),
        ("d = Clip (c, low, free)  y = QuantizeLinear (d, s)", "y"),
        ("d = Clip (c, high, low)  y = QuantizeLinear (d, s)", "y"),
        ("d = Tanh (c)  y = QuantizeLinear (d, s)", "y"),
    ],
)
def test_a_result_that_is_not_just_quantized_ends_the_group(ending, outputs):
    (group,) = groups_of(f"{PRODUCT} {ending}", outputs)
    assert (group.result, group.clip, group.output.name) == (None, None, "c")
    assert operators(group)[-1] == "MatMul"


def test_a_shared_input_belongs_to_neither_group():
    first, second = groups_of(f"{PRODUCT}  y = Neg (a)", "c, y")
    assert (operators(first), operators(second)) == (["Dequantize", "MatMul"], ["Neg"])
    assert first.inputs[0].node is second.inputs[0].node


@pytest.mark.parametrize(
    ("dequantize", "found"),
    [
        ("<axis = -2> (m, pair)", [(0, 0)]),
        ("<axis = 1, block_size = 4> (m, blocks)", [(1, 4)]),
        ("<axis = 1> (m, pair)", []),
        ("<axis = 1, block_size = 2> (m, blocks)", []),
        ("<axis = 0> (x, pair)", []),
        ("(m, free)", []),
    ],
)
def test_parameters_must_be_constant_and_certain_to_fit(dequantize, found):
    groups = groups_of(f"w = DequantizeLinear {dequantize}  y = Neg (w)")
    assert [(group.inputs[0].axis, group.inputs[0].block_size) for group in groups] == found
