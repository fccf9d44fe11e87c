"""Joining products that share their input, such as a layer's queries, keys and values.

One wide product fills the GPU better than several narrow ones, and reads the input once. Its
parts are views, so they cost nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from epkit.sdk import Array, Graph, Node, Value

_MOST_SIBLINGS = 4  # More would keep results in memory long before they are needed.
_COLUMN_MULTIPLE = 8  # Keeps each part aligned.
_LOW_BIT = "com.microsoft.MatMulNBits"

# These take a part as it lies. Other readers would lose their place in an epilogue, or copy it.
_READERS = frozenset(
    {"Attention", "Gelu", "Mul", "Reshape", "RotaryEmbedding", "Shape", "Sigmoid", "Swish"}
    | {f"com.microsoft.{op}" for op in ("GroupQueryAttention", "QuickGelu", "RotaryEmbedding")}
)


class Joined(NamedTuple):
    """`nodes` do the work of the model's `sources`, and can run in the place of the first."""

    sources: Sequence[Node]
    nodes: Sequence[Node]


class _Layer(NamedTuple):
    """A product with constant weights, and the Add of its bias if one follows."""

    product: Node
    columns: int
    add: Node | None = None
    bias: Value | None = None

    @property
    def output(self) -> Value | None:
        return (self.add or self.product).output()


def join_siblings(graph: Graph, taken: Collection[Node]) -> Iterator[Joined]:
    """`taken` are nodes to leave alone."""
    families: dict[Hashable, list[_Layer]] = defaultdict(list)
    for node in graph.nodes:
        layer = _layer(graph, node)
        if layer and node not in taken and layer.add not in taken and _may_be_part(graph, layer):
            families[_kind(layer)].append(layer)
    for family in families.values():
        for start in range(0, len(family) - 1, _MOST_SIBLINGS):
            yield _joined(family[start : start + _MOST_SIBLINGS])


def _layer(graph: Graph, node: Node) -> _Layer | None:
    weights = list(filter(None, node.inputs[1:]))
    # A weight that another node reads would be on the GPU twice.
    if not all(each.is_constant and graph.sole_consumer(each) for each in weights):
        return None
    columns = _count_columns(node)
    if columns is None or columns <= 0 or columns % _COLUMN_MULTIPLE:
        return None
    add = graph.sole_consumer(node.output())
    if add and add.op == "Add":
        for bias in add.reads():
            if bias.is_constant and bias.shape == (columns,):
                return _Layer(node, columns, add, bias)
    return _Layer(node, columns)


def _count_columns(node: Node) -> int | None:
    if node.op == _LOW_BIT:
        return int(node.attributes["N"])
    weights = node.input(1) if node.op == "MatMul" else None
    return _sizes(weights)[1] if weights and weights.rank == 2 else None


def _sizes(constant: Value) -> list[int]:
    return [size for size in constant.shape or () if isinstance(size, int)]


def _kind(layer: _Layer) -> Hashable:
    """Equal for layers that differ only in how many columns they have, and in their weights."""
    x, *weights = layer.product.inputs
    settings = sorted(item for item in layer.product.attributes.items() if item[0] != "N")
    per_column = [
        each and (each.dtype, math.prod(_sizes(each)) / layer.columns) for each in weights
    ]
    return layer.product.op, x, repr(settings), *per_column


def _may_be_part(graph: Graph, layer: _Layer) -> bool:
    return not graph.is_output(layer.output) and all(
        reader.op in _READERS
        or (reader.op == "com.microsoft.MultiHeadAttention" and reader.input(3) is None)
        for reader in graph.consumers(layer.output)
    )


def _joined(layers: Sequence[_Layer]) -> Joined:
    first = layers[0].product
    x = next(first.reads())
    columns = [layer.columns for layer in layers]

    def constant(parts: Sequence[Array], axis: int | None) -> Value:
        return Value.of(f"{first.name} weights", np.concatenate(parts, axis))

    def following(op_type: str, *inputs: Value, outputs: Sequence[Value | None]) -> Node:
        attributes = {"axis": -1} if op_type == "Split" else {}
        return Node(first.name, op_type, "", 18, inputs, tuple(outputs), attributes)

    # Low-bit weights have one column after another, whatever their shapes.
    axis = None if first.op == _LOW_BIT else 1
    weights = [
        constant([_contents(each) for each in same], axis) if same[0] else None
        for same in zip(*(layer.product.inputs[1:] for layer in layers), strict=True)
    ]
    attributes = {**first.attributes, "N": sum(columns)} if axis is None else first.attributes
    whole = Value(f"{first.name} joined")
    nodes = [replace(first, inputs=(x, *weights), outputs=(whole,), attributes=attributes)]
    if any(layer.bias for layer in layers):
        assert x.dtype is not None
        biases = [
            _contents(layer.bias) if layer.bias else np.zeros(layer.columns, x.dtype.numpy)
            for layer in layers
        ]
        biased = Value(f"{first.name} biased")
        nodes.append(following("Add", whole, constant(biases, 0), outputs=[biased]))
        whole = biased
    lengths = Value.of(f"{first.name} columns", np.array(columns, np.int64))
    nodes.append(following("Split", whole, lengths, outputs=[layer.output for layer in layers]))
    sources = [node for layer in layers for node in (layer.product, layer.add) if node]
    return Joined(sources, nodes)


def _contents(value: Value | None) -> Array:
    contents = value.constant if value else None
    assert contents is not None
    return contents
