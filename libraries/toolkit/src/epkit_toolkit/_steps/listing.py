"""What a step list computes, before anything is decided about slots or memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from epkit.sdk import Claim, CompileError, Node, Partition, Value
from epkit_graph.ir.ordering import running_order
from epkit_graph.ops.operands import operands
from epkit_graph.support.sharing import one_copy_of
from epkit_toolkit._fusions import Fusion
from epkit_toolkit._specification import attributes_at
from epkit_toolkit._support.entry import Entry, present_operands


class Operation(NamedTuple):
    """One call of a kernel, or one node of shape arithmetic.

    Attributes:
        operands: The node's, with prepared constants in place of the originals.
        names: Of the partition's nodes that it computes.
        prepared: The positions of the prepared constants.
    """

    node: Node
    operands: tuple[Value | None, ...]
    names: tuple[str, ...]
    on_host: bool
    prepared: tuple[int, ...] = ()


class Listing(NamedTuple):
    """Operations in an order in which they can run."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    operations: tuple[Operation, ...]


def listing_of(partition: Partition, entries: Mapping[str, Entry]) -> Listing:
    position = {node: at for at, node in enumerate(partition.nodes)}
    placed = [
        (position[node], Operation(node, operands(node), (node.name,), on_host=True))
        for node in partition.host_nodes
    ]
    for claim in partition.claims:
        for node, group in _calls(claim):
            names = tuple(each.name for each in sorted(group, key=position.__getitem__))
            last = max(position[each] for each in group)
            placed.append((last, _operation(node, names, entry_for(node, entries))))
    operations = [operation for _, operation in sorted(placed, key=lambda pair: pair[0])]
    return Listing(partition.inputs, partition.outputs, _in_running_order(operations))


def entry_for(node: Node, entries: Mapping[str, Entry]) -> Entry:
    if node.op not in entries:
        raise CompileError(f"the support table has no kernel for {node.op}", node=node.name)
    return entries[node.op]


def _calls(claim: Claim) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """The nodes to call kernels for, each with the claimed nodes that it stands for."""
    tag = claim.tag.replacement if isinstance(claim.tag, Fusion) else claim.tag
    if isinstance(tag, Node):
        yield tag, claim.nodes
    else:
        yield from ((node, (node,)) for node in claim.nodes)


def _operation(node: Node, names: tuple[str, ...], entry: Entry) -> Operation:
    given = present_operands(node)
    prepared = {}
    for at, value in enumerate(given):
        if value is not None and at in entry.prepare:
            if (contents := value.constant) is None:
                raise CompileError(f"input {at} of {node.op} must be a constant", node=node.name)
            array = one_copy_of(np.asarray(entry.prepare[at](node, contents)))
            prepared[at] = given[at] = Value.of(value.name, array)
    # The node keeps only the type of what was prepared, so that the original is not stored too.
    inputs = tuple(
        Value(value.name, value.type) if value and at in prepared else value
        for at, value in enumerate(node.inputs)
    )
    attributes = MappingProxyType({**attributes_at(node, entry.opset), **node.attributes})
    node = replace(node, inputs=inputs, attributes=attributes)
    return Operation(node, tuple(given), names, on_host=False, prepared=tuple(prepared))


def _in_running_order(operations: list[Operation]) -> tuple[Operation, ...]:
    """A group with several outputs may have to run before a node that lies within its span."""
    reads = [[str(id(value)) for value in each.operands] for each in operations]
    producers = {
        str(id(value)): at for at, each in enumerate(operations) for value in each.node.writes()
    }
    return tuple(operations[at] for at in running_order(reads, producers))
