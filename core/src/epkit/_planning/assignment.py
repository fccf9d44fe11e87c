"""Who takes which node: each provider in turn is offered what the earlier ones left."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from epkit._planning.grouping import Group, find_cyclic
from epkit._planning.placement import Declined
from epkit._planning.rewriting import splice
from epkit._plugins.provider import Provider
from epkit.errors import InvalidModel
from epkit.sdk import Claim, Graph, Node, Refusal

MAX_FUNCTION_DEPTH = 64
"""How deeply function bodies may call further functions."""

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_NO_REASON = "not claimed, and no reason given"


@dataclass
class Assignment:
    """The nodes of one graph, shared out.

    Attributes:
        graph: With the function bodies that were kept in place of their nodes.
        driven: Control flow that core drives. The bodies have yet to be assigned.
        left: The nodes that nobody took.
    """

    graph: Graph
    left: list[Node]
    claims: list[tuple[Provider, Claim]] = field(default_factory=list)
    driven: list[Node] = field(default_factory=list)
    refusals: dict[Node, tuple[Declined, ...]] = field(default_factory=dict)


class _Answer(NamedTuple):
    """One provider's answer to an offer. Every node on offer has a claim or a reason.

    Attributes:
        obstacles: For a refused function, the innermost refusal within its body.
    """

    graph: Graph
    claims: list[Claim]
    reasons: dict[Node, str]
    expanded: dict[Node, Graph]
    obstacles: dict[Node, str]


class Assigner:
    """Assigns graphs, and remembers what providers claimed but then failed to compile."""

    def __init__(
        self,
        providers: Callable[[], Iterator[Provider]],
        expand: Callable[[Node, Graph], Graph | None],
    ) -> None:
        self._providers = providers
        self._expand = expand
        self._bodies: dict[Node, Graph | None] = {}
        self._bans: dict[tuple[Provider, Node], str] = {}

    def ban(self, provider: Provider, nodes: Sequence[Node], reason: str) -> None:
        self._bans.update(((provider, node), reason) for node in nodes)

    def assign(self, graph: Graph) -> Assignment:
        for _ in range(MAX_FUNCTION_DEPTH):
            assignment = self._offer_to_each(graph)
            # A function that no single provider can take is shared out like the model itself.
            bodies = {
                node: body
                for node in assignment.left
                if (body := self._body_of(node, assignment.graph)) is not None
            }
            if not bodies:
                return assignment
            graph = splice(assignment.graph, bodies)
        raise _too_deep(next(iter(bodies)))

    def _offer_to_each(self, graph: Graph) -> Assignment:
        result = Assignment(graph, left=list(graph.nodes))
        providers = self._providers()
        # Providers are opened as they are reached, so look for work before looking for the next.
        while result.left and (provider := next(providers, None)) is not None:
            settled = [claim.nodes for _, claim in result.claims]
            answer = self._offer(provider, result.graph, result.left, settled, depth=0)
            result.graph = answer.graph
            result.claims += [(provider, claim) for claim in answer.claims]
            for node, body in answer.expanded.items():
                result.refusals |= dict.fromkeys(body.nodes, result.refusals.get(node, ()))
            result.left = []
            for node, reason in answer.reasons.items():
                if node in answer.obstacles and not answer.obstacles[node].endswith(reason):
                    reason += f"; in its function body, {answer.obstacles[node]}"
                earlier = result.refusals.get(node, ())
                result.refusals[node] = (*earlier, Declined(provider.name, reason))
                # Core drives such a node. A later provider would claim it with all of its bodies.
                reserved = self._takes_some_of(provider, node)
                (result.driven if reserved else result.left).append(node)
        result.driven += [node for node in result.left if node.op in _CONTROL_FLOW]
        result.left = [node for node in result.left if node.op not in _CONTROL_FLOW]
        return result

    def _offer(
        self,
        provider: Provider,
        graph: Graph,
        nodes: Sequence[Node],
        settled: list[Group],
        depth: int,
    ) -> _Answer:
        """Offer the nodes whole, and then the function bodies of those that were refused."""
        claims, reasons = self._ask(provider, graph, nodes, settled)
        expanded: dict[Node, Graph] = {}
        obstacles: dict[Node, str] = {}
        for node in reasons:
            body = None if (provider, node) in self._bans else self._body_of(node, graph)
            if body is None:
                continue
            if depth >= MAX_FUNCTION_DEPTH:
                raise _too_deep(node)
            trial = self._offer(provider, body, body.nodes, [], depth + 1)
            obstacle = self._obstacle(provider, trial, depth + 1)
            if obstacle is None:
                expanded[node] = trial.graph
            else:
                obstacles[node] = obstacle
        if not expanded:
            return _Answer(graph, claims, reasons, expanded, obstacles)

        # Ask again, since claims may now reach across the edges of the bodies.
        graph = splice(graph, expanded)
        on_offer = {*nodes, *(inner for body in expanded.values() for inner in body.nodes)}
        nodes = [node for node in graph.nodes if node in on_offer]
        return _Answer(graph, *self._ask(provider, graph, nodes, settled), expanded, obstacles)

    def _obstacle(self, provider: Provider, answer: _Answer, depth: int) -> str | None:
        """What keeps the provider from computing a whole graph, with core driving control flow."""
        for node, reason in answer.reasons.items():
            if node.op not in _CONTROL_FLOW:
                return answer.obstacles.get(node, f"{node.op}: {reason}")
            for body in node.bodies():
                inner = self._offer(provider, body, body.nodes, [], depth)
                if (obstacle := self._obstacle(provider, inner, depth)) is not None:
                    return obstacle
        return None

    def _takes_some_of(self, provider: Provider, node: Node) -> bool:
        """Whether `node` is control flow with something for the provider, or nothing for anyone."""
        if node.op not in _CONTROL_FLOW:
            return False
        for body in node.bodies():
            answer = self._offer(provider, body, body.nodes, [], depth=0)
            inner = (each for each in answer.reasons if _holds_work(each))
            if answer.claims or any(self._takes_some_of(provider, each) for each in inner):
                return True
        return not _holds_work(node)

    def _ask(
        self, provider: Provider, graph: Graph, nodes: Sequence[Node], settled: list[Group]
    ) -> tuple[list[Claim], dict[Node, str]]:
        """The claims that can be honoured, and why each other node is left."""
        banned = {
            node: self._bans[provider, node] for node in nodes if (provider, node) in self._bans
        }
        offered = [node for node in nodes if node not in banned]
        answers = provider.capability(graph, offered) if offered else []
        reasons = {each.node: str(each.reason) for each in answers if isinstance(each, Refusal)}
        waiting = [_tidy(each) for each in answers if isinstance(each, Claim)]

        free = set(offered)
        accepted: list[Claim] = []
        while waiting:
            chosen, waiting = _pick_disjoint(waiting, free, reasons)
            firm = [*settled, *(claim.nodes for claim in accepted)]
            cyclic = find_cyclic(graph, firm, [claim.nodes for claim in chosen])
            accepted += [claim for claim in chosen if claim.nodes not in cyclic]
            if not cyclic:
                break
            for group in cyclic:  # Claims that overlapped with these get another chance.
                free.update(group)
                reasons |= dict.fromkeys(group, "a path leaves its claimed group and comes back")
        reasons |= banned
        left = (node for node in nodes if node in free or node in banned)
        return accepted, {node: reasons.get(node, _NO_REASON) for node in left}

    def _body_of(self, node: Node, graph: Graph) -> Graph | None:
        if node not in self._bodies:
            self._bodies[node] = self._expand(node, graph)
        return self._bodies[node]


def _pick_disjoint(
    claims: list[Claim], free: set[Node], reasons: dict[Node, str]
) -> tuple[list[Claim], list[Claim]]:
    """Split claims into those that get their nodes, which leave `free`, and those that do not."""
    chosen, passed_over = [], []
    for claim in claims:
        if free.issuperset(claim.nodes):
            free.difference_update(claim.nodes)
            chosen.append(claim)
        else:
            passed_over.append(claim)
            for node in claim.nodes:
                reasons.setdefault(node, "it was claimed together with a node that is not on offer")
    return chosen, passed_over


def _tidy(claim: Claim) -> Claim:
    """The claim with each node once. A pattern may well match one producer twice."""
    nodes = dict.fromkeys(claim.nodes)
    if len(nodes) == len(claim.nodes):
        return claim
    return Claim(*nodes, tag=claim.tag, precision=claim.precision, constants=claim.constants)


def _holds_work(node: Node) -> bool:
    return any(body.nodes for body in node.bodies())


def _too_deep(node: Node) -> InvalidModel:
    cause = f"functions call each other more than {MAX_FUNCTION_DEPTH} levels deep"
    return InvalidModel(cause, node=node.origin or node.name)
