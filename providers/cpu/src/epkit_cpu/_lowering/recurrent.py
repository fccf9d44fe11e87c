"""Recurrent layers."""

from __future__ import annotations

from epkit.sdk import DataType, InvalidModel, Node, TensorType
from epkit_cpu._builder import Builder, required
from epkit_cpu._registry import direct, lower_directly, lowers


def _refuse_ancient(node: Node) -> str | None:
    return f"{node.op} had another meaning before opset 7" if node.version < 7 else None


direct("RNN", "GRU", "LSTM", refuse=_refuse_ancient)


def _infer_quantized_lstm(node: Node) -> list[TensorType]:
    x = required(node, 0)
    steps, batch, _ = x.shape if x.shape and len(x.shape) == 3 else (None, None, None)
    directions = 2 if node.attributes.get("direction") == "bidirectional" else 1
    hidden = node.attributes.get("hidden_size")
    state = (directions, batch, hidden if isinstance(hidden, int) and hidden > 0 else None)
    shapes = [(steps, *state), state, state]
    return [TensorType(DataType.FLOAT, shape) for shape in shapes[: len(node.outputs)]]


@lowers("com.microsoft.DynamicQuantizeLSTM", infer=_infer_quantized_lstm)
def _quantized_lstm(builder: Builder, node: Node) -> None:
    if len(node.outputs) > 3 or "layout" in node.attributes:
        raise InvalidModel("DynamicQuantizeLSTM has three outputs and no layout", node=node.name)
    lower_directly(builder, node)
