"""Which nodes QNN takes. Each is lowered for trial, and the backend is asked about the result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from epkit.sdk import Claim, Graph, Node, Refusal
from epkit_qnn._constants import too_large
from epkit_qnn._fusions import Group, find_groups, precision_of, reads_nibbles
from epkit_qnn._masks import Masks
from epkit_qnn._program import Unsupported
from epkit_qnn._session import Session
from epkit_qnn._translation import Translation, lowering_of, needed_constants
from epkit_qnn._values import has_fixed_shape


def judge(session: Session, graph: Graph, nodes: Sequence[Node]) -> Iterator[Claim | Refusal]:
    free = set(nodes)
    masks = session.floats and Masks(graph, session.floats)
    if session.floats and masks:
        # Where shapes are still open, the constants that masks are made of are not yet folded.
        for node in filter(_has_fixed_shapes, masks.unfit & free):
            free.remove(node)
            yield Refusal(node, f"{too_large(session.floats)}, and it is not just a mask")
    for match in find_groups(graph, quantized=session.backend.is_htp) if session.fuse else ():
        if free.issuperset(match.nodes) and _takes_group(session, match):
            free.difference_update(match.nodes)
            yield Claim(*match.nodes, precision=precision_of(match))
    answers = {node: _judge_node(session, node) for node in nodes if node in free}
    claimed = {node for node, answer in answers.items() if isinstance(answer, Claim)}
    for path in masks.paths if masks else ():
        # Core would part the nodes that wait for a run from the others, in the middle of the mask.
        if path <= claimed and len(set(map(_has_fixed_shapes, path))) > 1:
            members = [node for node in nodes if node in path]
            yield Claim(*members, constants=[x for node in members for x in needed_constants(node)])
            claimed -= path
    yield from answers.values()


def _takes_group(session: Session, group: Group) -> bool:
    if not all(map(_has_fixed_shapes, group.nodes)):
        # A hope, where 4-bit weights could not wait to be claimed on their own.
        return reads_nibbles(group)
    try:
        if not reads_nibbles(group) and not _is_settled(group.nodes):
            return False
        Translation(session).add_group(group)
    except Unsupported:
        return False
    return True


def _has_fixed_shapes(node: Node) -> bool:
    return all(map(has_fixed_shape, node.reads()))


def _judge_node(session: Session, node: Node) -> Claim | Refusal:
    try:
        lowering_of(node)
        # Otherwise the claim is a hope, and core asks again once a run has shown the rest.
        if _is_settled([node]):
            Translation(session).add_node(node)
    except Unsupported as reason:
        return Refusal(node, str(reason))
    return Claim(node, constants=needed_constants(node))


def _is_settled(nodes: Iterable[Node]) -> bool:
    """Whether all the shapes and contents that lowering needs are known."""
    try:
        for node in nodes:
            lowering_of(node)
            if not _has_fixed_shapes(node):
                return False
            if not all(value.is_constant for value in needed_constants(node)):
                return False
    except Unsupported:
        return False
    return True
