"""Convolutions."""

from __future__ import annotations

from epkit.sdk import Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._registry import lowers


def emit_convolution(
    builder: Builder, conv: kernels.Conv | kernels.ConvTranspose, output: Value | None
) -> None:
    """Add a convolution whose image and output are in ONNX's layout."""
    rank = conv.weights.rank if conv.x.rank is None else conv.x.rank
    emit_channels_last(builder, conv, [output], rank)


@lowers("Conv")
def _conv(builder: Builder, node: Node) -> None:
    emit_convolution(builder, kernels.Conv.from_node(node), node.output())


@lowers("ConvTranspose")
def _conv_transpose(builder: Builder, node: Node) -> None:
    emit_convolution(builder, kernels.ConvTranspose.from_node(node), node.output())
