"""Small models in the form that Quark's XINT8 preset gives, and what a DPU must make of them."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import epkit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Net:
    """Each method gives the name of a dequantized tensor."""

    def __init__(self, *shape):
        self.random = np.random.default_rng(0)
        self.shape = shape
        self.nodes, self.initializers = [], []
        self.x = self.fix("x", 4)

    def node(self, op, *inputs, **attributes):
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def fix(self, real, fix_point, zero_point=128):
        zero = np.uint8(zero_point) if zero_point else np.int8(0)
        parameters = self.constant(np.float32(2.0**-fix_point)), self.constant(zero)
        codes = self.node("QuantizeLinear", real, *parameters)
        return self.node("DequantizeLinear", codes, *parameters)

    def weights(self, *shape, fix_point=8):
        codes = self.constant(self.random.integers(-128, 128, shape, np.int8))
        return self.node("DequantizeLinear", codes, self.constant(np.float32(2.0**-fix_point)))

    def layer(self, op, *inputs, then=None, fix_point=4, **attributes):
        """`then` is an activation's name, or a factor."""
        result = self.node(op, *inputs, **attributes)
        if then == "Relu":
            result = self.node("Relu", result)
        elif then == "Relu6":
            result = self.node("Clip", result, *(self.constant(np.float32(n)) for n in (0, 6)))
        elif then == "LeakyRelu":
            result = self.node("LeakyRelu", result, alpha=26 / 256)
        elif then:
            result = self.node("Mul", result, self.constant(np.float32(then)))
        return self.fix(result, fix_point)

    def conv(self, source, *shape, op="Conv", **attributes):
        bias = self.weights(shape[op == "ConvTranspose"], fix_point=6)
        return self.layer(op, source, self.weights(*shape), bias, **attributes)

    def model(self, *outputs):
        graph = helper.make_graph(
            self.nodes,
            "net",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.initializers,
        )
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def branching_model(batch="n"):
    """Two DPU subgraphs with a transposition between them, and an output from each."""
    net = Net(batch, 3, 6, 5)
    first = net.conv(net.x, 4, 3, 3, 3, pads=[1] * 4, then="Relu")
    total = net.layer("Add", first, net.conv(first, 4, 4, 1, 1), fix_point=3)
    flat = net.layer("Flatten", total, fix_point=2)
    return net.model(net.layer("Gemm", flat, net.weights(120, 7), fix_point=1), first)


def feeds(*shape):
    return {"x": np.random.default_rng(1).normal(0, 2, shape).astype(np.float32)}


def emulated(model, **options):
    return epkit.InferenceSession(
        model, providers=[("vitisai", {"emulate": True, **options}), "cpu"]
    )


def run_onnxruntime(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, feeds)


def run_with_ties_up(model, feeds):
    """onnxruntime's results, with a nudge before each rounding that a DPU would do."""
    proto = onnx.load_from_string(model)
    graph = proto.graph
    graph.initializer.append(numpy_helper.from_array(np.float32(2**-15), "nudge"))
    for node in list(graph.node):
        if node.op_type == "QuantizeLinear" and node.input[0] not in feeds:
            step, nudged = f"{node.output[0]}_step", f"{node.output[0]}_nudged"
            graph.node.append(helper.make_node("Mul", [node.input[1], "nudge"], [step]))
            graph.node.append(helper.make_node("Add", [node.input[0], step], [nudged]))
            node.input[0] = nudged
    return run_onnxruntime(proto.SerializeToString(), feeds)


def assert_as_on_a_dpu(session, model, feeds):
    results = session.run(None, feeds)
    assert "vitisai" in session.last_run.providers
    for result, expected in zip(results, run_with_ties_up(model, feeds), strict=True):
        assert len(np.unique(expected)) > 2
        np.testing.assert_array_equal(result, expected, strict=True)


def left_to_others(session):
    return [node.op for node in session.placement.nodes if node.provider != "vitisai"]


def dpu_partitions(session):
    return sum(each.provider == "vitisai" for each in session.placement.partitions)


def with_output_before(model, op):
    proto = onnx.load_from_string(model)
    (node,) = (node for node in proto.graph.node if node.op_type == op)
    proto.graph.output[0].name = node.input[0]
    return proto.SerializeToString()


def output_step(model):
    """The scale of the first output."""
    graph = onnx.load_from_string(model).graph
    (node,) = (node for node in graph.node if graph.output[0].name in node.output)
    (scale,) = (each for each in graph.initializer if each.name == node.input[1])
    return numpy_helper.to_array(scale).item()
