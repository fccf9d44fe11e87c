"""Convolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from epkit.sdk import Node, Value
from epkit_cpu._builder import Builder
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._registry import lowers


def lower_conv(
    builder: Builder, inputs: Sequence[Value | None], output: Value, attributes: Mapping[str, Any]
) -> None:
    """A convolution with ONNX's inputs, attributes and layout."""
    emit_channels_last(builder, "Conv", inputs, [output], _rank_of(inputs[:2]), **attributes)


def _rank_of(values: Sequence[Value | None]) -> int | None:
    return next((value.rank for value in values if value and value.rank is not None), None)


@lowers("Conv", "ConvTranspose")
def _convolution(builder: Builder, node: Node) -> None:
    rank = _rank_of(node.inputs[:2])
    emit_channels_last(builder, node.op, node.inputs, node.outputs, rank, **node.attributes)
