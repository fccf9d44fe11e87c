"""The shapes of the operators in `unofficial_schemas`, apart from the normalizations."""

from __future__ import annotations

from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    Size,
    dims_of,
)
from epkit_graph.ops.movement import slice_shape
from epkit_graph.ops.rule import Rule, Rules, like_first


def _crop_shape(node: Node, inputs: Inputs) -> Dims | None:
    source, border = dims_of(inputs), node.attributes["border"]
    if source is None or len(source) != 4:
        return None
    if stated := node.attributes.get("scale"):
        return (*source[:2], *stated)
    left, top, right, bottom = border
    sizes = [
        max(size - cut, 0) if isinstance(size, int) else Size()
        for size, cut in zip(source[2:], (top + bottom, left + right), strict=True)
    ]
    return (*source[:2], *sizes)


RULES: Rules = {
    "Affine": Rule(shape=like_first),
    "Crop": Rule(shape=_crop_shape),
    "DynamicSlice": Rule(shape=slice_shape),
    "ImageScaler": Rule(shape=like_first),
    "MemcpyFromHost": Rule(shape=like_first),
    "MemcpyToHost": Rule(shape=like_first),
    "ParametricSoftplus": Rule(shape=like_first),
    "Scale": Rule(shape=like_first),
    "ScaledTanh": Rule(shape=like_first),
    "ThresholdedRelu": Rule(shape=like_first),
}
