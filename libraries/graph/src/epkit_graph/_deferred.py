"""Public functions that need onnx. They import it when they are called, and not before.

Importing onnx is slow, and a provider that starts from the compile cache never calls them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from epkit_graph.ir.graph import Graph, Value

if TYPE_CHECKING:
    import onnx


def to_onnx(
    graph: Graph, *, locate: Callable[[Value], str | None] | None = None
) -> onnx.ModelProto:
    """A model that computes `graph`, with the constants as initializers and all known types.

    Its inputs are the graph's inputs and then its captures. Values keep their names, unless two
    share one. Raises `CompileError` if the nodes come from opsets that one model cannot combine.

    Args:
        locate: Asked once about each constant. If it gives a file's name, the constant is not read,
            and becomes external data that fills that file. Protobuf itself holds at most 2 GB.
    """
    from epkit_graph.load import export

    return export.to_onnx(graph, locate)


def widen_halves(graph: Graph) -> Graph:
    """The graph with its float16 and bfloat16 arithmetic in float32, rounded only where it must be.

    Call it on a partition, before `find_fusions`, and on each body: it does not enter those.
    Inputs, captures and outputs stay the same values. Halves are left only with:

    - Cast, BitCast, IsInf and OneHot, control flow and sequences;
    - operators that move or select the elements of inputs and weights, such as Gather;
    - the tables of com.microsoft's EmbedLayerNormalization;
    - nodes with a result of unknown type.

    An added Cast has the name of the node that it serves, so spans and errors name the model's own.
    """
    from epkit_graph.infer import widening

    return widening.widen_halves(graph)
