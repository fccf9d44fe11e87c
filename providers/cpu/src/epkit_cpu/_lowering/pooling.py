"""Pools, and local response normalization, which pools over channels."""

from __future__ import annotations

from epkit.sdk import Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._registry import direct, kernel_named, lowers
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
    pool = kernel_named(node.op).from_node(node)
    if isinstance(pool, kernels.SumPooling):
        pool.count_overhang = counts_overhang(node)
    emit_channels_last(builder, pool, node.outputs, rank)


direct("MaxUnpool")
