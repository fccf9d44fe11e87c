"""Which nodes QNN takes. Each is lowered for trial, and the backend is asked about the result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from epkit.sdk import Claim, Graph, Node, Refusal
from epkit_qnn._backend import Backend
from epkit_qnn._fusions import find_groups, precision_of
from epkit_qnn._program import Unsupported
from epkit_qnn._translation import Translation, lowering_of, needed_constants
from epkit_qnn._values import has_fixed_shape


def judge(
    backend: Backend, graph: Graph, nodes: Sequence[Node], *, fuse: bool
) -> Iterator[Claim | Refusal]:
    free = set(nodes)
    for match in find_groups(graph, quantized=backend.is_htp) if fuse else ():
        if not free.issuperset(match.nodes) or not _is_settled(match.nodes):
            continue
        try:
            Translation(backend).add_group(match)
        except Unsupported:
            continue
        free.difference_update(match.nodes)
        yield Claim(*match.nodes, precision=precision_of(match))
    yield from (_judge_node(backend, node) for node in nodes if node in free)


def _judge_node(backend: Backend, node: Node) -> Claim | Refusal:
    try:
        lowering_of(node)
        # Otherwise the claim is a hope, and core asks again once a run has shown the rest.
        if _is_settled([node]):
            Translation(backend).add_node(node)
    except Unsupported as reason:
        return Refusal(node, str(reason))
    return Claim(node, constants=needed_constants(node))


def _is_settled(nodes: Iterable[Node]) -> bool:
    """Whether all the shapes and contents that lowering needs are known."""
    try:
        for node in nodes:
            lowering_of(node)
            if not all(map(has_fixed_shape, node.reads())):
                return False
            if not all(value.is_constant for value in needed_constants(node)):
                return False
    except Unsupported:
        return False
    return True
