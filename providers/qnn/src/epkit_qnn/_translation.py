"""Lowering nodes to operations that the backend has approved."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from epkit.sdk import DataType, InvalidInput, Node, Value
from epkit_qnn import _masks
from epkit_qnn._axes import MAX_RANK
from epkit_qnn._builder import Builder
from epkit_qnn._constants import fit_constants, too_large
from epkit_qnn._fusions import Group, NarrowProduct, lower_narrow, lower_quantized
from epkit_qnn._lowering.call import Call
from epkit_qnn._program import FLOAT, Tensor, Unsupported, needed_for, require
from epkit_qnn._registry import Lowering, lowerings
from epkit_qnn._session import Session
from epkit_qnn._values import Values, storage_of
from epkit_toolkit import Fusion, operands, unknown_features

# These only name a type, or read a shape.
_IGNORED_INPUTS = {"CastLike": 1, "EyeLike": 0, "Shape": 0, "Size": 0}
_MOVE_CODES = ("Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# `Masks` has judged the constants of the first, and a MaxPool pads with minus infinity.
_SATURATING = _masks.OPERATORS | {"MaxPool"}


def lowering_of(node: Node) -> Lowering:
    """Raises `Unsupported` for all that can be told without knowing shapes."""
    lowering = lowerings.find(node)
    if isinstance(lowering, str):
        raise Unsupported(lowering)
    if reason := unknown_features(node):
        raise Unsupported(reason)
    require(node.version >= lowering.since, f"QNN needs opset {lowering.since} or later for it")
    unread = (*lowering.constants, _IGNORED_INPUTS.get(node.op))
    data = [value for index, value in enumerate(operands(node)) if value and index not in unread]
    for value in (*data, *node.writes()):
        storage_of(value.dtype)
    if lowering.floats_only:
        dtype = data[0].dtype if data else DataType.FLOAT
        require(storage_of(dtype) == FLOAT, f"QNN computes it on floats, not on {dtype}")
    return lowering


def needed_constants(node: Node) -> list[Value]:
    """The inputs whose contents the node's lowering needs."""
    wanted = lowerings.entries[node.op].constants
    return [value for index, value in enumerate(operands(node)) if value and index in wanted]


class Translation:
    """A QNN graph under construction. A step that raises `Unsupported` leaves no trace in it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.builder = Builder(session.floats)
        self.values = Values(self.builder)

    def add_node(self, node: Node) -> None:
        self._add([node], node.outputs, lambda: self._lower(node))

    def add_group(self, group: Group) -> None:
        def lower() -> Sequence[Tensor | None]:
            if isinstance(group, Fusion):
                return self._lower(group.replacement)
            if isinstance(group, NarrowProduct):
                return [lower_narrow(self.builder, self.values, group)]
            return [lower_quantized(self.builder, self.values, group)]

        self._add(group.nodes, [group.output], lower)

    def _lower(self, node: Node) -> Sequence[Tensor | None]:
        codes = self.values.as_codes(node.input(0)) if node.op in _MOVE_CODES else None
        call = Call(node, self.values, {0: codes} if codes else {})
        results = lowering_of(node).lower(self.builder, call)
        return [results] if isinstance(results, Tensor) else results

    def _add(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value | None],
        lower: Callable[[], Sequence[Tensor | None]],
    ) -> None:
        builder = self.builder
        builder.nodes = tuple(node.name for node in nodes)
        known_operations, known_guards = len(builder.operations), len(builder.guards)
        try:
            results = lower()
            wanted = [
                tensor for value, tensor in zip(outputs, results, strict=False) if value and tensor
            ]
            wanted += (tensor for tensor, _ in builder.guards[known_guards:])
            self._approve(wanted, known_operations, nodes[0].op if len(nodes) == 1 else "")
            self.values.define(outputs, results)
        except (Unsupported, InvalidInput) as reason:  # The second is the toolkit's.
            del builder.guards[known_guards:]
            raise Unsupported(str(reason)) from None

    def _approve(self, results: Sequence[Tensor], start: int, op: str) -> None:
        floats, are_masks = self._session.floats, op in _SATURATING
        if floats and not are_masks:
            folded = (x.contents for x in results if x.contents is not None and x.dtype == FLOAT)
            require(all(map(floats.holds, folded)), too_large(floats))
        for operation in needed_for(results, self.builder.operations[start:]):
            if floats:
                fit_constants(self.builder, operation, floats, are_masks=are_masks)
            # Reshapes to and from high ranks vanish between neighbours and at a graph's edges.
            ranks = (tensor.rank for tensor in (*operation.inputs, *operation.outputs))
            if operation.type != "Reshape" or max(ranks) <= MAX_RANK:
                self._session.validate(operation)
