"""For backends that compute float16 and bfloat16 in float32."""

from __future__ import annotations

from epkit.sdk import Graph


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
    from epkit_graph.infer import (
        widening,  # Importing onnx is slow, and a cached model never needs it.
    )

    return widening.widen_halves(graph)
