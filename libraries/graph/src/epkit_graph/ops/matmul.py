"""Matrix products."""

from __future__ import annotations

import re

from epkit_graph.ir.graph import Node
from epkit_graph.ops.dims import (
    broadcast,
)
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    dims_of,
)
from epkit_graph.ops.rule import Rule, Rules

_EQUATION = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _einsum_shape(node: Node, inputs: Inputs) -> Dims | None:
    left, arrow, right = node.attributes["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs):
        return None
    labelled: dict[str, Dims] = {}
    for index, term in enumerate(terms):
        parts, dims = _EQUATION.fullmatch(term), dims_of(inputs, index)
        if parts is None or dims is None:
            return None
        head, ellipsis, tail = parts.groups()
        spare = len(dims) - len(head) - len(tail)
        if spare < 0 or (spare and not ellipsis):
            return None
        named = dims[: len(head)] + dims[len(head) + spare :]
        axes = [(label, (dim,)) for label, dim in zip(head + tail, named, strict=True)]
        for label, sizes in [*axes, ("...", dims[len(head) : len(head) + spare])]:
            labelled[label] = broadcast(labelled.get(label, ()), sizes)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    if (parts := _EQUATION.fullmatch(right)) is None:
        return None
    result: Dims = ()
    for label in [*parts[1], *filter(None, [parts[2]]), *parts[3]]:
        if label not in labelled:
            return None
        result += labelled[label]
    return result


RULES: Rules = {"Einsum": Rule(shape=_einsum_shape)}
