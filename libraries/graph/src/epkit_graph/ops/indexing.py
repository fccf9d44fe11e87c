"""Gathering by indices."""

from __future__ import annotations

from typing import Any

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops.facts import (
    Entries,
    Inputs,
    entries_of,
)
from epkit_graph.ops.rule import Rule, Rules


def _gather_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    source, indices = entries_of(inputs[0]), entries_of(inputs[1])
    if source is None or indices is None:
        return None
    valid = range(-len(source), len(source))
    return tuple(source[i] if isinstance(i, int) and i in valid else None for i in indices)


def _compute_gather(node: Node, data: Array, indices: Array) -> Any:
    return data.take(indices, node.attributes["axis"])


RULES: Rules = {"Gather": Rule(entries=_gather_entries, compute=_compute_gather)}
