"""For backends whose compiler takes an ONNX model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from epkit.sdk import Graph

if TYPE_CHECKING:
    import onnx


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """A model that computes `graph`, with the constants as initializers and all known types.

    Its inputs are the graph's inputs and then its captures. Values keep their names, unless two
    share one. Protobuf holds at most 2 GB, so the result for a larger graph cannot be serialised.
    Raises `CompileError` if the nodes come from opsets that one model cannot combine.
    """
    from epkit_graph.load import (
        export,  # Importing onnx is slow, and a cached model never needs it.
    )

    return export.to_onnx(graph)
