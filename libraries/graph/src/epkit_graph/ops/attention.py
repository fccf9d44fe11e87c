"""The standard attention operator."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_graph.ir.graph import Node
from epkit_graph.ops.dims import (
    quotient,
    total,
)
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    Size,
    dims_of,
    fact_at,
    unknown_dims,
)
from epkit_graph.ops.rule import Rule, Rules


def _attention_shapes(node: Node, inputs: Inputs) -> Sequence[Dims]:
    """onnx's own inference treats an unknown size as zero."""
    ranks = {len(dims) for index in range(3) if (dims := dims_of(inputs, index)) is not None}
    if ranks not in ({3}, {4}):
        return ()
    (rank,) = ranks
    query, key, value = (
        _by_heads(dims_of(inputs, index), node.attributes.get(name, 0))
        for index, name in enumerate(("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    batch, heads, queries, _ = query
    keys = total([_by_heads(dims_of(inputs, 4), 0)[2], key[2]]) if fact_at(inputs, 4) else key[2]
    width = heads * value[3] if isinstance(heads, int) and isinstance(value[3], int) else Size()
    return (
        (batch, heads, queries, value[3]) if rank == 4 else (batch, queries, width),
        (batch, key[1], keys, key[3]),
        (batch, value[1], keys, value[3]),
        (batch, heads, queries, keys),
    )


def _by_heads(dims: Dims | None, heads: int) -> Dims:
    """As [batch, head, sequence, element], from that or from [batch, sequence, head * element]."""
    if dims is not None and len(dims) == 4:
        return dims
    if dims is None or len(dims) != 3 or heads < 1:
        return unknown_dims(4)
    return (dims[0], heads, dims[1], quotient(dims[2:], [heads]))


RULES: Rules = {"Attention": Rule(shapes=_attention_shapes)}
