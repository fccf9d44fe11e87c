"""Small models for the tests of loading and refining."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from epkit_graph.infer.refine import refine
from epkit_graph.ir.graph import Graph
from epkit_graph.load.export import to_onnx
from epkit_graph.load.model import load_model


def parse(text, opset=18, ir_version=10, **initializers):
    imports = f'["" : {opset}, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: {imports}>\n{text}")
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def holding(tensor, opset=25):
    """A model whose only output is the initializer `tensor`."""
    graph = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name=tensor.name)], [tensor])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def evaluate(node, graph):
    alone = Graph("fold", (), tuple(node.writes()), (node,), graph.opsets)
    return [np.asarray(result) for result in ReferenceEvaluator(to_onnx(alone)).run(None, {})]


def refined(text, opset=18, *, evaluate=evaluate, infer=None, **initializers):
    model = load_model(parse(text, opset, **initializers))
    return refine(model.graph, evaluate=evaluate, infer=infer, functions=model.functions)


def operators(graph):
    return [node.op_type for node in graph.nodes]


def nested_ifs(depth):
    """Built in place, since protobuf refuses to copy messages that are nested too deeply."""
    model = parse("g (bool c, float[1] x) => (float[1] y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        other = node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH).g
        other.output.add(name="x")
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model
