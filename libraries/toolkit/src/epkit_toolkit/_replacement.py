"""Telling the nodes that `find_fusions` makes from those of a model."""

from __future__ import annotations

from epkit.sdk import Node

FUSED_DOMAIN = "epkit.fused"
"""For patterns that no ONNX operator computes exactly. docs/toolkit.md defines its operators."""


class Replacement(Node):
    """A node that stands in for several of a model's nodes."""

    __slots__ = ()


def misuses_fused_domain(node: Node) -> bool:
    """Whether a model itself uses the domain. Nothing has then checked the node's operands."""
    return node.domain == FUSED_DOMAIN and not isinstance(node, Replacement)
