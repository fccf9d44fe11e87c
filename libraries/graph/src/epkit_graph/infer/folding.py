"""Decides which nodes are computed ahead of time, and has them computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from epkit_graph.errors import Cancelled, Error, OutOfMemory
from epkit_graph.infer.widening import widen_halves
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.half_constants import rounded
from epkit_graph.ir.limits import MAX_FOLD_BYTES, MAX_TOTAL_FOLD_BYTES, SMALL_FOLD_BYTES
from epkit_graph.ir.types import Array, DataType
from epkit_graph.load.tensors import contents
from epkit_graph.ops.facts import Fact
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption

Evaluate: TypeAlias = Callable[[Node, Graph], Sequence[Array] | None]
"""Computes the outputs that a node has, from inputs that are all constant. `None` declines."""

_RANDOM = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
# Providers recognise quantized weights by these nodes.
_QUANTIZATION = {"DequantizeLinear", "DequantizePacked", "DynamicQuantizeLinear", "QuantizeLinear"}
_NEVER_FOLDED = frozenset(_RANDOM | _QUANTIZATION)
_RESHAPING = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# The size of their results depends on the data, but is within a small multiple of the input's.
_SELECTING = frozenset({"Compress", "NonZero", "Unique"})
_MAX_DEFERRED_STEPS = 8


def from_entries(name: str, fact: Fact) -> Value | None:
    """The constant that shape arithmetic arrived at, if it knows every element."""
    if fact.entries is None or not all(isinstance(entry, int) for entry in fact.entries):
        return None
    shape, dtype = fact.static_shape, fact.dtype
    assert shape is not None
    assert dtype is not None
    return Value.of(name, np.array(fact.entries, dtype.numpy).reshape(shape))


class Folder:
    """Folds the nodes of one graph and its bodies, within the limits."""

    def __init__(self, evaluate: Evaluate | None) -> None:
        self._evaluate = evaluate
        self._bytes_left = MAX_TOTAL_FOLD_BYTES

    def fold(self, node: Node, outputs: Sequence[Fact], graph: Graph) -> list[Value] | None:
        """The constants that replace `node.writes()`, of which `outputs` are the facts.

        The node is a standard operator, and its inputs are all constant.
        """
        if node.op_type in _NEVER_FOLDED or not all(fact.dtype for fact in outputs):
            return None
        # Halves are folded in float32, and their readers can still get that precision.
        (wide,) = widen_halves(Graph(node.name, (), (), (node,), graph.opsets)).nodes
        if wide is node:
            return self._fold(node, outputs, graph)
        constants = self._fold(wide, [Fact.of_type(value.type) for value in wide.writes()], graph)
        return constants and list(map(_as_declared, constants, outputs))

    def _fold(self, node: Node, outputs: Sequence[Fact], graph: Graph) -> list[Value] | None:
        input_bytes = sum(_bytes(Fact.of_type(value.type)) or 0 for value in set(node.reads()))
        if (alias := _rearranged(node, outputs[0], input_bytes)) is not None:
            return [alias]
        if self._evaluate is None or input_bytes > MAX_FOLD_BYTES:
            return None
        if any(fact.dtype is DataType.STRING for fact in outputs):
            return None  # Their shapes do not bound their size.

        sizes = [_bytes(fact) for fact in outputs]
        if None in sizes:
            if node.op_type not in _SELECTING or input_bytes > SMALL_FOLD_BYTES:
                return None
        elif not self._fits_budget(sum(filter(None, sizes)), input_bytes):
            return None
        try:
            arrays = self._evaluate(node, graph)
        except Cancelled:
            raise
        except Error:
            reraise_interruption()
            return None  # It may be in a branch that is never taken. If not, the run reports it.
        if arrays is None or len(arrays) != len(outputs) or not all(map(_fits, arrays, outputs)):
            return None
        output_bytes = sum(array.nbytes for array in arrays)
        if not self._fits_budget(output_bytes, input_bytes):
            return None
        self._bytes_left -= output_bytes
        names = (value.name for value in node.writes())
        return [Value.of(n, np.asarray(a, order="C")) for n, a in zip(names, arrays, strict=True)]

    def _fits_budget(self, output_bytes: int, input_bytes: int) -> bool:
        return output_bytes <= min(max(input_bytes, SMALL_FOLD_BYTES), self._bytes_left)


def _as_declared(constant: Value, fact: Fact) -> Value:
    assert fact.dtype is not None
    return constant if constant.dtype is fact.dtype else rounded(constant, fact.dtype)


def _bytes(fact: Fact) -> int | None:
    shape, dtype = fact.static_shape, fact.dtype
    return None if shape is None or dtype is None else math.prod(shape) * dtype.numpy.itemsize


def _fits(array: object, fact: Fact) -> bool:
    if not isinstance(array, np.ndarray) or fact.dtype is None or array.dtype != fact.dtype.numpy:
        return False
    return fact.static_shape in (None, array.shape)


def _rearranged(node: Node, output: Fact, input_bytes: int) -> Value | None:
    """A result that is the input's elements in another arrangement, with no second copy held."""
    source, target, shape = node.input(0), node.output(), output.static_shape
    if source is None or target is None or shape is None or source.shape is None:
        return None
    if node.op == "Identity" or (node.op in ("Cast", "CastLike") and source.dtype == output.dtype):
        return Value(target.name, source.type, source._contents)

    order = None
    if node.op == "Transpose" and input_bytes > SMALL_FOLD_BYTES:
        axes = range(len(source.shape))
        order = node.attributes.get("perm", axes[::-1])
        if sorted(order) != list(axes):
            return None
    elif node.op not in _RESHAPING or _bytes(output) != _bytes(Fact.of_type(source.type)):
        return None
    arrangement = _Arrangement.of(source).then(order, shape)
    if len(arrangement.steps) > _MAX_DEFERRED_STEPS:
        return None
    if input_bytes <= SMALL_FOLD_BYTES:
        return Value.of(target.name, arrangement())
    return Value(target.name, output.type, arrangement)


@frozen()
class _Arrangement:
    """A constant after some steps, each a transposition (or none) and then a reshape."""

    source: Value
    steps: tuple[tuple[Sequence[int] | None, tuple[int, ...]], ...] = ()

    @staticmethod
    def of(value: Value) -> _Arrangement:
        return value._contents if isinstance(value._contents, _Arrangement) else _Arrangement(value)

    def then(self, order: Sequence[int] | None, shape: tuple[int, ...]) -> _Arrangement:
        return _Arrangement(self.source, (*self.steps, (order, shape)))

    def __call__(self) -> Array:
        array = contents(self.source)
        try:
            for order, shape in self.steps:
                array = (array if order is None else array.transpose(order)).reshape(shape)
            array = np.asarray(array, order="C")
        except MemoryError:
            raise OutOfMemory(f"the tensor {self.source.name!r} does not fit in memory") from None
        array.flags.writeable = False
        return array
