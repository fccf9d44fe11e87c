"""Pools, and local response normalization, which pools over channels."""

from __future__ import annotations

from epkit.sdk import Node
from epkit_cpu._builder import Builder, required
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import contested_pooling, counts_overhang


@lowers(
    *("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"),
    "LRN",
    refuse=contested_pooling,
)
def _pool(builder: Builder, node: Node) -> None:
    rank = required(node, 0).rank
    if rank is None and "kernel_shape" in node.attributes:
        rank = len(node.attributes["kernel_shape"]) + 2
    attributes = {**node.attributes, "count_overhang": counts_overhang(node)}
    emit_channels_last(builder, node.op, node.inputs, node.outputs, rank, **attributes)


direct("MaxUnpool")
