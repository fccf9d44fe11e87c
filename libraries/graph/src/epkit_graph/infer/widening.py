"""Rewrites a graph of float16 or bfloat16 so that it keeps float32 between its nodes.

A value of halves is either stored or computed. Inputs, weights and the results of the model's Casts
are stored: halves hold them exactly. What arithmetic gives is computed, and stays in float32.
"""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType

from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.half_constants import HALVES, unrounded, widened
from epkit_graph.ir.types import DataType, TensorType
from epkit_graph.ops.schemas import find_operator

# Their results depend on the type that their inputs are declared with.
_TYPE_BOUND = frozenset({"BitCast", "IsInf", "OneHot"})
# They keep every element, so it costs the same to convert before them as after.
_REARRANGING = frozenset(
    {"Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
# They write into their first input, as a decoder does into its cache.
_UPDATING = frozenset({"Concat", "Scatter", "ScatterElements", "ScatterND", "TensorScatter"})
# They give the same results in halves as in float32.
_EXACT = frozenset(
    {
        *_REARRANGING,
        *_UPDATING,
        *("CenterCropPad", "Compress", "DepthToSpace", "Dropout", "Expand", "MaxUnpool"),
        *("Gather", "GatherElements", "GatherND", "ReverseSequence", "Slice", "SpaceToDepth"),
        *("Split", "Tile", "Trilu", "Where"),
        *("ArgMax", "ArgMin", "IsNaN", "NonZero", "TopK", "Unique"),
        *("ConstantOfShape", "EyeLike", "Shape", "Size"),
        *("OptionalGetElement", "OptionalHasElement"),
    }
)
_CASTS = frozenset({"Cast", "CastLike"})
# By operator, the inputs of which it reads only a few rows.
_TABLES = {"com.microsoft.EmbedLayerNormalization": (2, 3, 4)}
_OUTPUT_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype")
_FIRST_CAST_TO_A_TYPE_NUMBER = 6


def widen_halves(graph: Graph) -> Graph:
    """See `epkit_graph.widen_halves`."""
    if not any(map(_has_halves, graph.nodes)):
        return graph
    nodes = _Widener(graph).run()
    return Graph(graph.name, graph.inputs, graph.outputs, nodes, graph.opsets, graph.captures)


class _Widener:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes: list[Node] = []
        self._wide: dict[Value, Value] = {}
        self._computed: set[Value] = set()
        self._pending: dict[Value, Node] = {}  # Computed by this node, and not yet rounded.
        self._feeds_arithmetic = _find_arithmetic_operands(graph)

    def run(self) -> tuple[Node, ...]:
        for node in self._graph.nodes:
            if not _has_halves(node) or not self._runs_wide(node):
                self._add_as_declared(node)
            elif node.op in _CASTS:
                self._add_model_cast(node)
            else:
                self._add_wide(node)
            for value in filter(self._graph.is_output, node.writes()):
                self._round(value)
        return tuple(self._nodes)

    def _runs_wide(self, node: Node) -> bool:
        if _needs_declared_types(node):
            return False
        if _is_arithmetic(node):
            return True
        if self._updates_cache(node):
            return False
        # Converting ahead of a Transpose or a Pad leaves it next to the product that absorbs it.
        converts_early = node.op in _REARRANGING and node.output() in self._feeds_arithmetic
        return converts_early or any(map(self._is_computed, node.reads()))

    def _is_computed(self, value: Value) -> bool:
        return value in self._computed or unrounded(value) is not None

    def _updates_cache(self, node: Node) -> bool:
        """For such a node only the few new elements are converted, and not the whole cache."""
        cache = node.input(0)
        if node.op not in _UPDATING or cache is None or not self._graph.is_output(node.output()):
            return False
        return not cache.is_constant and not self._is_computed(cache)

    def _add_as_declared(self, node: Node) -> None:
        for value in node.reads():
            self._round(value)
        self._nodes.append(node)

    def _add_wide(self, node: Node) -> None:
        inputs = tuple(self._operand(node, index) for index in range(len(node.inputs)))
        outputs = tuple(value and self._result(value, node) for value in node.outputs)
        retyped = {
            name: int(DataType.FLOAT)
            for name in _OUTPUT_TYPE_ATTRIBUTES
            if isinstance(node.attributes.get(name), int) and node.attributes[name] in HALVES
        }
        attributes = MappingProxyType({**node.attributes, **retyped})
        self._nodes.append(replace(node, inputs=inputs, outputs=outputs, attributes=attributes))

    def _add_model_cast(self, node: Node) -> None:
        """A Cast rounds to its target type, unless that is its input's declared type."""
        source, target = node.input(0), node.output()
        assert source is not None
        assert target is not None
        if self._is_computed(source):
            target = self._result(target, node) if source.dtype is target.dtype else target
            source = self._widen(source, node)
        self._add_cast(source, target, node)

    def _operand(self, node: Node, index: int) -> Value | None:
        value = node.inputs[index]
        if value is None or (value.dtype or _implied_dtype(node, index)) not in HALVES:
            return value
        if index in _TABLES.get(node.op, ()) and not self._is_computed(value):
            return value
        if node.op == "Range":  # Its length is inferred from the halves.
            return self._widen_declared(value, node)
        return self._widen(value, node)

    def _result(self, value: Value, writer: Node) -> Value:
        if value.dtype not in HALVES:
            return value
        self._computed.add(value)
        self._pending[value] = writer
        self._wide[value] = _in_float(value)
        return self._wide[value]

    def _widen(self, value: Value, reader: Node) -> Value:
        if value not in self._wide:
            self._wide[value] = widened(value) if value.is_constant else self._cast(value, reader)
        return self._wide[value]

    def _widen_declared(self, value: Value, reader: Node) -> Value:
        self._round(value)
        return widened(value, keep_digits=False) if value.is_constant else self._cast(value, reader)

    def _cast(self, value: Value, reader: Node) -> Value:
        wide = _in_float(value)
        self._add_cast(value, wide, reader)
        return wide

    def _round(self, value: Value) -> None:
        """Make sure that `value` itself exists, in its declared type."""
        if writer := self._pending.pop(value, None):
            self._add_cast(self._wide[value], value, writer)

    def _add_cast(self, source: Value, target: Value, served: Node) -> None:
        opset = max(self._graph.opsets.get("", 1), _FIRST_CAST_TO_A_TYPE_NUMBER)
        cast = find_operator("", "Cast", opset)
        assert cast is not None
        assert target.dtype is not None
        own = served.attributes if served.op in _CASTS else {}
        attributes = MappingProxyType({**cast.defaults, **own, "to": int(target.dtype)})
        wiring = (source,), (target,)
        self._nodes.append(
            Node(served.name, "Cast", "", cast.version, *wiring, attributes, origin=served.origin)
        )


def _has_halves(node: Node) -> bool:
    return any(value.dtype in HALVES for value in (*node.reads(), *node.writes()))


def _needs_declared_types(node: Node) -> bool:
    if node.op in _TYPE_BOUND or any(node.bodies()) or not any(node.outputs):
        return True
    if any(value.dtype in (None, DataType.STRING) for value in node.writes()):
        return True
    return any(value.type and value.dtype is None for value in node.reads())  # Sequences, say.


def _is_arithmetic(node: Node) -> bool:
    if node.op in _UPDATING:
        return bool(node.attributes.get("reduction", "none") != "none")
    return node.op not in _EXACT and node.op not in _CASTS


def _find_arithmetic_operands(graph: Graph) -> set[Value]:
    """The values, outputs apart, that arithmetic reads, directly or after they are rearranged."""
    operands: set[Value] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op in _REARRANGING and node.output() in operands
        if passes_on or (_is_arithmetic(node) and not _needs_declared_types(node)):
            operands.update(value for value in node.reads() if not graph.is_output(value))
    return operands


def _implied_dtype(node: Node, index: int) -> DataType | None:
    """An input whose type nobody could infer has that of the inputs which it must match."""
    operator = find_operator(node.domain, node.op_type, node.version)
    types = [value.type if value else None for value in node.inputs]
    implied = operator.implied_input_type(index, types) if operator else None
    return implied.dtype if isinstance(implied, TensorType) else None


def _in_float(value: Value) -> Value:
    return Value(value.name, TensorType(DataType.FLOAT, value.shape))
