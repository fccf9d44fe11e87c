"""Which nodes compute in bfloat16, where the user allows it, and how their steps learn of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence, Set

import numpy as np

from epkit.sdk import DataType, Dim, Graph, Node, Value
from epkit_cpu import _kernels as kernels, _native
from epkit_cpu._bfloat16 import Method, on_arm
from epkit_cpu._builder import Builder
from epkit_cpu._passes.convolutions import winograd_size

_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
_MATRIX_PRODUCTS = frozenset(
    {"Gemm", "MatMul"}
    | {f"com.microsoft.{op}" for op in ("FusedGemm", "FusedMatMul", "TransposeMatMul")}
)
_CONVOLUTIONS = frozenset({"Conv", "com.microsoft.FusedConv"})
_RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_OF_ANY_SIZE = frozenset({"com.microsoft.Attention", "com.microsoft.MoE", "Einsum"})
_ATTENTION = frozenset(
    {"Attention"}
    | {f"com.microsoft.{kind}Attention" for kind in ("GroupQuery", "MultiHead", "Sparse")}
)
_PRODUCTS = (
    _MATRIX_PRODUCTS | _CONVOLUTIONS | _RECURRENT | _OF_ANY_SIZE | _ATTENTION | {"ConvTranspose"}
)
_TO_WHOLE_NUMBERS = frozenset(
    {"Ceil", "Floor", "Round", "QuantizeLinear", "DynamicQuantizeLinear"}
    | {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
)

# With fewer results for each row, rounding the row takes as long as the product saves.
_MIN_COLUMNS = 16
# Smaller tables are often of something other than embeddings, and there is little to save.
_MIN_TABLE_ELEMENTS = 1 << 20


class Reduction:
    """Makes the nodes of these names compute by `method`."""

    def __init__(self, method: Method | None, names: Set[str]) -> None:
        self._method, self._names = method, names
        self._tables: dict[Value, Value] = {}  # Several Gathers may share one.

    def apply(self, builder: Builder, first: int, nodes: Sequence[Node]) -> None:
        """To the builder's steps from `first` on, which are those of one node or one pattern."""
        products = [node.name for node in nodes if node.op in _PRODUCTS or node.op == "Gather"]
        if not products or not self._names >= set(products):
            return
        steps = builder.steps[first:]
        del builder.steps[first:]
        for step in steps:
            if isinstance(step.kernel, kernels.Reducible):
                step.kernel.bfloat16 = self._method
            if isinstance(step.kernel, kernels.Gather) and _is_embedding(step.kernel.x):
                step.kernel.x = self._rounded(step.kernel.x)
                builder.cast(builder.op(step.kernel), DataType.FLOAT, into=step.output)
            else:
                builder.steps.append(step)

    def _rounded(self, table: Value) -> Value:
        if table not in self._tables:
            halves = np.asarray(table.constant).astype(DataType.BFLOAT16.numpy)
            self._tables[table] = Value.of("", halves)
        return self._tables[table]


def reduced_names(graph: Graph, method: Method, *, optimize: bool) -> dict[Node, set[str]]:
    """The nodes that are reduced. Each has its own name, or those of the nodes in its bodies."""
    reduced = {}
    exact = _sources_of(graph, set(_sensitive_values(graph)))
    for node in graph.nodes:
        if node in exact:
            continue
        names = {node.name} if _gains(graph, node, method, optimize) else set()
        for body in node.bodies():
            names.update(*reduced_names(body, method, optimize=optimize).values())
        if names:
            reduced[node] = names
    return reduced


def _sensitive_values(graph: Graph) -> Iterator[Value]:
    """Values in which a small error makes a large one.

    What is rounded to a whole number may be off by a whole step, which often changes a shape. The
    frames that a vocoder upsamples set the pitch, whose error adds up in the waveform's phase.
    """
    upsampled: set[Value] = set()
    for node in graph.nodes:
        x = node.input(0)
        if x and node.op_type in _TO_WHOLE_NUMBERS:
            yield x
        if not upsampled.isdisjoint(node.reads()):
            upsampled.update(node.writes())
        elif x and node.op == "ConvTranspose" and len(node.attributes.get("strides", ())) == 1:
            upsampled.update(node.writes())
            yield x


def _sources_of(graph: Graph, values: set[Value]) -> set[Node]:
    """The nodes on whose elements these values depend."""
    sources = set()
    for node in reversed(graph.nodes):
        if node.op not in ("Shape", "Size") and not values.isdisjoint(node.writes()):
            sources.add(node)
            values.update(node.reads())
    return sources


def _gains(graph: Graph, node: Node, method: Method, optimize: bool) -> bool:
    first, second = node.input(0), node.input(1)
    if first is None or first.dtype not in _FLOATS:
        return False
    if all(value.is_constant for value in node.reads()):  # Folding keeps every digit.
        return False
    if node.op == "Gather":
        return _is_embedding(first)
    if node.op in _ATTENTION:
        return method != "weights"
    if node.op not in _PRODUCTS or second is None or _is_quantized(graph, (first, second)):
        return False
    if method == "weights" and not any(value.is_constant for value in node.reads()):
        return False
    if node.op in _CONVOLUTIONS and optimize and _winograd_is_faster(node, second, method):
        return False
    depth, columns = _depth_and_columns(node, first, second)
    return _at_least(depth, _native.MIN_BFLOAT16_DEPTH) and _at_least(columns, _MIN_COLUMNS)


def _is_embedding(table: Value) -> bool:
    if not table.is_constant or table.dtype is not DataType.FLOAT or table.rank != 2:
        return False
    return _at_least(_count(table.shape or ()), _MIN_TABLE_ELEMENTS)


def _is_quantized(graph: Graph, operands: Iterable[Value]) -> bool:
    """Such a product is computed in integers."""
    return any(
        each and each.op_type == "DequantizeLinear" for each in map(graph.producer, operands)
    )


def _winograd_is_faster(node: Node, weights: Value, method: Method) -> bool:
    """bfloat16 has twice float32's peak speed on x86-64, and four times on Arm."""
    if not weights.is_constant or node.attributes.get("group", 1) != 1:
        return False
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    size = winograd_size(shape, node.attributes) if len(shape) >= 3 else 0
    if method == "weights":
        return size > 0
    return size == 4 and shape[2:] == [3, 3] and not on_arm()


def _depth_and_columns(node: Node, first: Value, second: Value) -> tuple[Dim, Dim]:
    """The terms of each sum, and the sums for each row, as far as they are known."""
    shape, attributes = second.shape, node.attributes
    if node.op == "Einsum":
        return (None if _has_sums(attributes["equation"]) else 1), None
    if not shape or node.op in _OF_ANY_SIZE:
        return None, None
    if node.op in _RECURRENT:  # It has products of the input and of the state.
        deep_input = _at_least(shape[-1], _native.MIN_BFLOAT16_DEPTH)
        return (None if deep_input else attributes.get("hidden_size")), None
    if node.op in _MATRIX_PRODUCTS:
        if len(shape) == 1:
            return shape[0], 1
        depth, columns = (shape[-1], shape[-2]) if attributes.get("transB") else shape[-2:]
        if not isinstance(depth, int) and first.shape and not attributes.get("transA"):
            depth = first.shape[-1]
        return depth, columns
    groups = max(attributes.get("group", 1), 1)
    per_group = shape[0] // groups if isinstance(shape[0], int) else None
    rest = _count(shape[1:])
    return (per_group, rest) if node.op == "ConvTranspose" else (rest, per_group)


def _has_sums(equation: str) -> bool:
    """Whether a label of two operands is missing from the result."""
    operands, _, result = equation.partition("->")
    labels = [label for term in operands.split(",") for label in set(term) if label.isalpha()]
    return any(labels.count(label) > 1 and label not in result for label in labels)


def _count(sizes: Sequence[Dim]) -> int | None:
    known = [size for size in sizes if isinstance(size, int)]
    return math.prod(known) if len(known) == len(sizes) else None


def _at_least(size: Dim, least: int) -> bool:
    """Or unknown. The kernels check the depth again when they run."""
    return not isinstance(size, int) or size >= least
