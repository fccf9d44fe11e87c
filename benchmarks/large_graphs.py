"""Graphs of any size, in the forms that make a careless pass quadratic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT_SHAPE = (1, 8, 8, 8)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], f"{op}_{output}", **attributes))
        return output

    def constant(self, array: Any) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def weight(self, *shape: int) -> str:
        return self.constant(self._random.standard_normal(shape, dtype=np.float32) / 64)

    def model(self, *outputs: str) -> onnx.ModelProto:
        def tensor(name: str) -> onnx.ValueInfoProto:
            shape = ("batch", *INPUT_SHAPE[1:])
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        graph = helper.make_graph(
            self.nodes, "large", [tensor("x")], list(map(tensor, outputs)), self._weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def _repeated(block: Callable[[_Graph, str], str]) -> Callable[[int], onnx.ModelProto]:
    def build(nodes: int) -> onnx.ModelProto:
        graph, value = _Graph(), "x"
        while len(graph.nodes) < nodes:
            value = block(graph, value)
        return graph.model(value)

    return build


def _elementwise(graph: _Graph, value: str) -> str:
    return graph.add("Tanh", graph.add("Add", value, graph.weight(8)))


def _dense(graph: _Graph, value: str) -> str:
    product = graph.add("MatMul", value, graph.weight(8, 8))
    hidden = graph.add("Relu", graph.add("Add", product, graph.weight(8)))
    return graph.add("LayerNormalization", graph.add("Add", hidden, value), graph.weight(8))


def _convolution(graph: _Graph, value: str) -> str:
    filtered = graph.add("Conv", value, graph.weight(8, 8, 3, 3), pads=[1] * 4)
    return graph.add("Relu", graph.add("Add", filtered, value))


def _reshaping(graph: _Graph, value: str) -> str:
    batch = graph.add("Gather", graph.add("Shape", value), graph.constant([0]))
    shape = graph.add("Concat", batch, graph.constant(INPUT_SHAPE[1:]), axis=0)
    return graph.add("Reshape", graph.add("Transpose", value, perm=[0, 1, 3, 2]), shape)


def _folded(nodes: int) -> onnx.ModelProto:
    graph = _Graph()
    value = graph.weight(8)
    while len(graph.nodes) < nodes:
        value = _elementwise(graph, value)
    return graph.model(graph.add("Add", "x", value))


def _fan_in(nodes: int) -> onnx.ModelProto:
    graph = _Graph()
    return graph.model(graph.add("Sum", *(_elementwise(graph, "x") for _ in range(nodes // 2))))


def _outputs(nodes: int) -> onnx.ModelProto:
    graph = _Graph()
    return graph.model(*(_elementwise(graph, "x") for _ in range(nodes // 2)))


FORMS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "elementwise chain": _repeated(_elementwise),
    "dense layers": _repeated(_dense),
    "convolutions": _repeated(_convolution),
    "shape arithmetic": _repeated(_reshaping),
    "constant chain": _folded,
    "one wide sum": _fan_in,
    "many outputs": _outputs,
}
