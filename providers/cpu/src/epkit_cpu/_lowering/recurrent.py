"""Recurrent layers."""

from __future__ import annotations

from epkit.sdk import Node
from epkit_cpu._registry import direct


def _refuse_ancient(node: Node) -> str | None:
    return f"{node.op} had another meaning before opset 7" if node.version < 7 else None


direct("RNN", "GRU", "LSTM", refuse=_refuse_ancient)
direct("com.microsoft.DynamicQuantizeLSTM")
