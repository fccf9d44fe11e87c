"""Reductions and selections along axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops.dims import (
    normalized_axes,
)
from epkit_graph.ops.rule import Rule, Rules, same_rank


def reduced_axes(node: Node, rank: int, axes: Array | None = None) -> list[int]:
    """The axes that one of the Reduce operators folds, given its second operand."""
    if axes is not None and axes.size:
        return normalized_axes(axes.ravel(), rank)
    return [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))


def _compute_product(node: Node, data: Array, axes: Array | None = None) -> Any:
    chosen = tuple(reduced_axes(node, data.ndim, axes))
    return np.prod(data, chosen, data.dtype, keepdims=bool(node.attributes["keepdims"]))


_REDUCTION = Rule(shaping_inputs=(1,))

RULES: Rules = {
    "ReduceL1": _REDUCTION,
    "ReduceL2": _REDUCTION,
    "ReduceLogSum": _REDUCTION,
    "ReduceLogSumExp": _REDUCTION,
    "ReduceMax": _REDUCTION,
    "ReduceMean": _REDUCTION,
    "ReduceMin": _REDUCTION,
    "ReduceProd": _REDUCTION._replace(compute=_compute_product),
    "ReduceSum": _REDUCTION,
    "ReduceSumSquare": _REDUCTION,
    "TopK": Rule(fallback_shape=same_rank, shaping_inputs=(1,)),
}
