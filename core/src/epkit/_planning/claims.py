"""Settling which of one provider's claims can be honoured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from epkit._planning.grouping import Group, find_cyclic
from epkit.sdk import Claim, Graph, Node

_CYCLE = "a path leaves its claimed group and comes back"
_NOT_ON_OFFER = "it was claimed together with a node that is not on offer"
_OVERLAP = "it was claimed together with a node that an earlier claim has"


class Dropped(NamedTuple):
    """A claim on several nodes that core cannot honour.

    Attributes:
        culprit: The node that the reason speaks of, if any.
    """

    claim: Claim
    reason: str
    culprit: Node | None = None


def settle(
    graph: Graph, claims: Sequence[Claim], offered: set[Node], settled: Sequence[Group]
) -> tuple[list[Claim], list[Dropped]]:
    """The claims that hold, and the groups that do not. `settled` are other providers' claims."""
    waiting = [_tidy(claim) for claim in claims if not offered.isdisjoint(claim.nodes)]
    free = set(offered)
    accepted: list[Claim] = []
    dropped: list[Dropped] = []
    while waiting:
        chosen, waiting = _pick_disjoint(waiting, free)
        firm = [*settled, *(claim.nodes for claim in accepted)]
        cyclic = find_cyclic(graph, firm, [claim.nodes for claim in chosen])
        accepted += [claim for claim in chosen if claim.nodes not in cyclic]
        dropped += [Dropped(claim, _CYCLE) for claim in chosen if claim.nodes in cyclic]
        if not cyclic:
            break
        free.update(*cyclic)  # Claims that overlapped with these get another chance.
    # A claim on a single node after one on its group is the usual way to offer both.
    groups = (claim for claim in waiting if len(claim.nodes) > 1)
    return accepted, dropped + [_explain(claim, offered, free) for claim in groups]


def _pick_disjoint(claims: list[Claim], free: set[Node]) -> tuple[list[Claim], list[Claim]]:
    """Split claims into those that get their nodes, which leave `free`, and those that do not."""
    chosen, passed_over = [], []
    for claim in claims:
        if free.issuperset(claim.nodes):
            free.difference_update(claim.nodes)
            chosen.append(claim)
        else:
            passed_over.append(claim)
    return chosen, passed_over


def _explain(claim: Claim, offered: set[Node], free: set[Node]) -> Dropped:
    for node in claim.nodes:
        if node not in offered:
            return Dropped(claim, _NOT_ON_OFFER, node)
    return Dropped(claim, _OVERLAP, next(node for node in claim.nodes if node not in free))


def _tidy(claim: Claim) -> Claim:
    """The claim with each node once. A pattern may well match one producer twice."""
    nodes = dict.fromkeys(claim.nodes)
    if len(nodes) == len(claim.nodes):
        return claim
    return Claim(*nodes, tag=claim.tag, precision=claim.precision, constants=claim.constants)
