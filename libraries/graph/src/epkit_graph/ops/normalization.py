"""Normalizations."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    dims_of,
)
from epkit_graph.ops.rule import Rule, Rules, like_first


def _layer_norm_shapes(node: Node, inputs: Inputs) -> Sequence[Dims]:
    source, axis = dims_of(inputs), node.attributes["axis"]
    if source is None or not -len(source) <= axis < len(source):
        return ()
    statistics = source[:axis] + (1,) * len(source[axis:])
    return source, statistics, statistics


RULES: Rules = {
    "GroupNormalization": Rule(shape=like_first),
    "LayerNormalization": Rule(shapes=_layer_norm_shapes),
    "MeanVarianceNormalization": Rule(shape=like_first),
    "SimplifiedLayerNormalization": Rule(shapes=_layer_norm_shapes),
}
