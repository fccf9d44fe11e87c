"""Replaces a node by the body of its function, or by other nodes that compute the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from epkit_graph.errors import InvalidModel
from epkit_graph.infer.folding import Evaluate
from epkit_graph.infer.refine import Infer, Refiner
from epkit_graph.ir.graph import Graph, Node
from epkit_graph.load.building import NO_FUNCTIONS, Functions
from epkit_graph.load.calls import instantiate, schema_function
from epkit_graph.support.interruptions import reraise_interruption


def expand(
    node: Node,
    opsets: Mapping[str, int],
    functions: Functions = NO_FUNCTIONS,
    *,
    evaluate: Evaluate | None = None,
    infer: Infer | None = None,
) -> Graph | None:
    """The refined body of the model's function, or else the specification's, if there is one.

    Its inputs are what the node reads, constants apart. Its outputs are the very values that the
    node writes, each computed by one of its nodes. These may have bodies to expand in turn.
    """
    own = functions.get((node.domain, node.op_type))
    function = own or schema_function(node, opsets)
    if function is None:
        return None
    try:
        body = instantiate(function, node, functions)
        return in_place_of(node, body, functions, evaluate=evaluate, infer=infer)
    except InvalidModel:
        reraise_interruption()
        if own is not None:
            raise
        return None  # The specification's bodies do not cover every type that their operators do.


def in_place_of(
    node: Node,
    body: Graph,
    functions: Functions = NO_FUNCTIONS,
    *,
    evaluate: Evaluate | None = None,
    infer: Infer | None = None,
) -> Graph:
    """`body`, which reads the node's inputs, refined so that it writes the node's very outputs."""
    refiner = Refiner(evaluate, infer, functions)
    # A folded output is written by an Identity, which would be no progress on an Identity.
    nodes, outputs = refiner.run(body, tuple(node.writes()), fold_outputs=node.op != "Identity")
    origin = node.origin or node.name
    nodes = tuple(n if n.origin else dataclasses.replace(n, origin=origin) for n in nodes)
    return Graph(node.name, body.inputs, outputs, nodes, body.opsets)
