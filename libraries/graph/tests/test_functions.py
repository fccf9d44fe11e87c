"""Expanding calls, and writing graphs back as ONNX."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from epkit.errors import CompileError, InvalidModel
from epkit.sdk.toolkit import to_onnx
from epkit_graph.infer.functions import expand
from epkit_graph.infer.refine import refine
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.ir.types import DataType, TensorType
from epkit_graph.load.model import load_model
from libraries.graph.tests.models import operators, parse, refined

LOCAL = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
X = np.float32([[1, -2, 3], [0, 5, -1]])


def load(calls, *functions, **initializers):
    text = f"g (float[n,3] x) => (float[a,b] y) {{ {calls} }}"
    model = load_model(parse(f"\n{LOCAL}\n".join([text, *functions]), **initializers))
    return refine(model.graph, functions=model.functions), model.functions


def run(graph, **feeds):
    model = to_onnx(graph)
    onnx.checker.check_model(model, full_check=True)
    return ReferenceEvaluator(model).run(None, feeds)


def test_a_body_is_wired_to_its_call():
    graph, functions = load(
        "y = local.Outer <slope = 0.5> (x)",
        "Outer <slope> (a) => (b) { t = local.Inner <k: float = @slope> (a)\n b = Neg (t) }",
        "Inner <k> (a) => (b) { b = LeakyRelu <alpha: float = @k> (a) }",
    )
    [call] = graph.nodes
    assert call.outputs[0].type == TensorType(DataType.FLOAT, ("n", 3))
    outer = expand(call, graph.opsets, functions)
    assert (outer.inputs, outer.outputs) == (call.inputs, call.outputs)
    assert outer.nodes[-1].outputs == call.outputs
    [leaky] = expand(outer.nodes[0], outer.opsets, functions).nodes
    assert (leaky.attributes["alpha"], leaky.origin) == (0.5, call.name)
    assert len({call.name, leaky.name, *(node.name for node in outer.nodes)}) == 4


def test_defaults_and_omissions():
    graph, functions = load(
        "y = local.F (x)",
        """F <unset, slope: float = 0.25> (a, low) => (b, spare) {
            c = Clip (a, low)
            d = LeakyRelu <alpha: float = @slope> (c)
            b = Elu <alpha: float = @unset> (d)
            spare = Neg (a)
        }""",
    )
    clip, leaky, elu = expand(graph.nodes[0], graph.opsets, functions).nodes
    assert (clip.input(1), leaky.attributes["alpha"], elu.attributes["alpha"]) == (None, 0.25, 1)


def test_every_output_is_computed_by_a_node():
    graph, functions = load(
        "y, p, q, r = local.F (x)",
        "F (a) => (a, k, b, b) { k = Constant <value_floats = [7.0]> ()\n b = Neg (a) }",
    )
    body = expand(graph.nodes[0], graph.opsets, functions)
    assert all(body.producer(value) for value in graph.nodes[0].outputs)
    assert [each.tolist() for each in run(body, x=X)] == [X.tolist(), [7], *[(-X).tolist()] * 2]


def test_calls_that_differ_only_in_a_constant_do_not_share_a_shape():
    graph, _ = load(
        "a = local.F (x, double)\n b = local.F (x, triple)\n y = Concat <axis = 1> (a, b)",
        'F (a, s) => (b) { b = Resize (a, "", s) }',
        double=np.float32([1, 2]),
        triple=np.float32([1, 3]),
    )
    assert graph.outputs[0].shape[1] in (None, 15)


def test_overloads_are_told_apart():
    text = f"""g (float[1] x) => (float[1] y) {{ y = local.F (x) }}
        {LOCAL} F (a) => (b) {{ b = Neg (a) }} {LOCAL} F (a) => (b) {{ b = Abs (a) }}"""
    proto = parse(text)
    proto.functions[1].overload = proto.graph.node[0].overload = "second"
    model = load_model(proto)
    assert operators(expand(model.graph.nodes[0], model.graph.opsets, model.functions)) == ["Abs"]


def test_the_specifications_bodies():
    graph, _ = load("s = Softmax <axis = 0> (x)\n y = Neg (s)")
    body = expand(graph.nodes[0], graph.opsets)
    np.testing.assert_allclose(run(body, x=X)[0], np.exp(X) / np.exp(X).sum(0), rtol=1e-6)
    assert expand(graph.nodes[1], graph.opsets) is None


def test_a_graph_attribute_keeps_its_captures_and_constants_when_expanded():
    graph = refined(
        """g (seq(float[3]) s, float[3] x) => (seq(float[3]) y) {
            y = SequenceMap (s) <body = b (float[3] e) => (float[3] r) { r = Sum (e, x, w) }>
        }""",
        w=np.float32(100),
    )
    [result] = run(expand(graph.nodes[0], graph.opsets), s=[X[0], X[1]], x=X[0])
    np.testing.assert_array_equal(result, X + X[0] + 100)


def chain(length, calls):
    steps = "t = local.F{0} (a)\n b = local.F{0} (t)" if calls == 2 else "b = local.F{0} (a)"
    links = [f"F{index} (a) => (b) {{ {steps.format(index + 1)} }}" for index in range(length)]
    return [*links, f"F{length} (a) => (b) {{ b = Neg (a) }}"]


def test_inference_through_calls_takes_time_for_each_function_not_each_call():
    graph, _ = load("y = local.F0 (x)", *chain(18, calls=2))
    assert graph.outputs[0].shape == ("n", 3)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = local.F0 (a) }"], "'local.F0' is recursive"),
        (["F0 (a) => (b) { b = local.G (a) }", "G (a) => (b) { b = local.F0 (a) }"], "recursive"),
        (chain(MAX_NESTING, calls=1), "nested deeper than the limit"),
        (chain(22, calls=2), "expand to .* nodes, and the limit is"),
        (["F0 () => (b) { b = Constant <value_int = 1> () }"], "has 0 inputs"),
        (["F0 (a) => (b) { b = Neg (x) }"], "'x' is used, but nothing defines it"),
        (["F0 <k> (a) => (b) { b = Flatten <axis: int = @k> (a) }"], "'k' must be of type int"),
        (["F0 (a) => (a) {}"] * 2, "defined twice"),
    ],
)
def test_bad_functions(functions, message):
    with pytest.raises(InvalidModel, match=message):
        load('y = local.F0 <k = "text"> (x)', *functions)


def test_an_exported_graph_passes_the_checker_and_computes_the_same():
    graph = refined(
        """g (bool c, float[n,3] x) => (float[n,3] y, float[n,3] z) {
            m = LeakyRelu <alpha = 0.5> (x)
            z = Add (m, shared)
            y = If (c) <then_branch = a () => (float[n,3] t) { t = Sum (m, shared, own) },
                        else_branch = b () => (float[n,3] x) {}>
        }""",
        shared=np.float32([1, 2, 3]),
        own=np.float32(10),
    )
    z = np.where(X < 0, X / 2, X) + np.float32([1, 2, 3])
    np.testing.assert_array_equal(run(graph, c=np.array(True), x=X), [z + 10, z])
    np.testing.assert_array_equal(run(graph, c=np.array(False), x=X), [X, z])


def test_a_function_keeps_its_own_opset_and_export_does_not_change_its_meaning():
    model = load_model(
        parse("""g (float[2,2,2] x) => (float[2,2,2] y) { y = local.F (x) }
            <domain: "local", opset_import: ["" : 11]> F (a) => (b) { b = Softmax (a) }""")
    )
    body = expand(model.graph.nodes[0], model.graph.opsets, model.functions)
    assert body.nodes[0].version == 11
    with pytest.raises(CompileError, match="Softmax-11 cannot be written in a model of opset 18"):
        to_onnx(dataclasses.replace(body, opsets=model.graph.opsets))


def test_export_separates_values_that_share_a_name():
    graph = refined("g (float[3] x, float[3] z) => (float[3] y) { y = Sub (x, z) }")
    inputs = (graph.inputs[0], dataclasses.replace(graph.inputs[1], name="x"))
    node = dataclasses.replace(graph.nodes[0], inputs=inputs)
    twins = dataclasses.replace(graph, inputs=inputs, nodes=(node,))
    np.testing.assert_array_equal(run(twins, x=X[0], x_0=X[1])[0], X[0] - X[1])
