"""Who takes which node: each provider in turn is offered what the earlier ones left."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from epkit._planning.claims import Dropped, settle
from epkit._planning.grouping import Group
from epkit._planning.host_nodes import ShapeArithmetic, worth_keeping
from epkit._planning.node_rules import NodeRules
from epkit._planning.placement import Declined
from epkit._planning.rewriting import splice
from epkit._plugins.provider import Provider
from epkit.errors import Error, InvalidModel, ProviderError
from epkit.sdk import Claim, Graph, Node, Refusal

MAX_FUNCTION_DEPTH = 64
"""How deeply function bodies and decompositions may lead to further ones."""

ON_HOST = object()
"""The tag of the claims that core makes for a provider's arithmetic on shapes."""

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
_NO_REASON = "not claimed, and no reason given"
_SERVES_OTHERS = "it computes a shape only for nodes that the provider does not take"

Expand: TypeAlias = Callable[[Provider | None, Node, Graph], Graph | None]
"""Gives a provider's decomposition of a node, or with no provider the body of its function."""


@dataclass
class Assignment:
    """The nodes of one graph, shared out.

    Attributes:
        graph: With the bodies and decompositions that were kept in place of their nodes.
        driven: Control flow that core drives. The bodies have yet to be assigned.
        left: The nodes that nobody took.
    """

    graph: Graph
    left: list[Node]
    claims: list[tuple[Provider, Claim]] = field(default_factory=list)
    driven: list[Node] = field(default_factory=list)
    refusals: dict[Node, tuple[Declined, ...]] = field(default_factory=dict)
    dropped: list[tuple[Provider, Dropped]] = field(default_factory=list)


@dataclass
class _Answer:
    """One provider's answer to an offer. Every node on offer has a claim or a reason.

    Attributes:
        withheld: Those of the nodes with a reason that the provider was not asked about.
        obstacles: For a node that was refused in parts too, the form that was tried and the
            innermost refusal within it.
    """

    graph: Graph
    claims: list[Claim]
    reasons: dict[Node, str]
    dropped: list[Dropped]
    withheld: set[Node]
    expanded: dict[Node, Graph] = field(default_factory=dict)
    obstacles: dict[Node, tuple[str, str]] = field(default_factory=dict)


class Assigner:
    """Assigns graphs, and remembers what providers claimed but then vetoed or failed to compile."""

    def __init__(
        self, providers: Callable[[], Iterator[Provider]], expand: Expand, rules: NodeRules
    ) -> None:
        self._providers = providers
        self._expand = expand
        self._rules = rules
        self._shape_arithmetic = ShapeArithmetic()
        self._bodies: dict[tuple[Provider | None, Node], Graph | None] = {}
        self._bans: dict[tuple[Provider, Node], str] = {}

    def ban(self, provider: Provider, nodes: Sequence[Node], reason: str) -> None:
        self._bans.update(((provider, node), reason) for node in nodes)

    def assign(self, graph: Graph) -> Assignment:
        for _ in range(MAX_FUNCTION_DEPTH):
            assignment = self.offer_to_each(graph)
            # A function that no single provider can take is shared out like the model itself.
            bodies = {
                node: body
                for node in assignment.left
                if (body := self._body_of(None, node, assignment.graph)) is not None
            }
            if not bodies:
                return assignment
            graph = splice(assignment.graph, bodies)
        raise _too_deep(None, next(iter(bodies)))

    def offer_to_each(self, graph: Graph) -> Assignment:
        """One round of `assign`, in which each node goes whole to one provider, or to none."""
        result = Assignment(graph, left=list(graph.nodes))
        providers = self._providers()
        # Providers are opened as they are reached, so look for work before looking for the next.
        while result.left and (provider := next(providers, None)) is not None:
            settled = [claim.nodes for _, claim in result.claims]
            answer = self._offer(provider, result.graph, result.left, settled, depth=0)
            result.graph = answer.graph
            result.claims += [(provider, claim) for claim in answer.claims]
            result.dropped += [(provider, each) for each in answer.dropped]
            for node, body in answer.expanded.items():
                result.refusals |= dict.fromkeys(body.nodes, result.refusals.get(node, ()))
            result.left = []
            for node, reason in answer.reasons.items():
                form, obstacle = answer.obstacles.get(node, ("", reason))
                if not obstacle.endswith(reason):
                    reason += f"; in its {form}, {obstacle}"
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
        """Offer the nodes whole, and then in parts those that were refused."""
        first = self._ask(provider, graph, nodes, settled)
        for node in first.reasons:
            if node not in first.withheld:
                self._offer_in_parts(provider, node, first, depth)
        if not first.expanded:
            return first

        # Ask again, since claims may now reach across the edges of the bodies.
        graph = splice(graph, first.expanded)
        on_offer = {*nodes, *(inner for body in first.expanded.values() for inner in body.nodes)}
        second = self._ask(provider, graph, [n for n in graph.nodes if n in on_offer], settled)
        second.expanded, second.obstacles = first.expanded, first.obstacles
        return second

    def _offer_in_parts(self, provider: Provider, node: Node, answer: _Answer, depth: int) -> None:
        """Note in `answer` the first form of the node that the provider takes whole, or why not."""
        for form, author in (("decomposition", provider), ("function body", None)):
            body = self._body_of(author, node, answer.graph)
            if body is None:
                continue
            if depth >= MAX_FUNCTION_DEPTH:
                raise _too_deep(author, node)
            trial = self._offer(provider, body, body.nodes, [], depth + 1)
            obstacle = self._obstacle(provider, trial, depth + 1)
            if obstacle is None:
                answer.expanded[node] = trial.graph
                return
            answer.obstacles.setdefault(node, (form, obstacle))

    def _obstacle(self, provider: Provider, answer: _Answer, depth: int) -> str | None:
        """What keeps the provider from computing a whole graph, with core driving control flow."""
        for node, reason in answer.reasons.items():
            if node in answer.obstacles:
                return answer.obstacles[node][1]
            if node.op in _CONTROL_FLOW:
                for body in node.bodies():
                    inner = self._offer(provider, body, body.nodes, [], depth)
                    if (obstacle := self._obstacle(provider, inner, depth)) is not None:
                        return obstacle
            elif reason != _SERVES_OTHERS:  # Then one of those others is the obstacle.
                return f"{node.op}: {reason}"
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
    ) -> _Answer:
        """The claims that can be honoured, and why each other node is left."""
        withheld = {node: why for node in nodes if (why := self._objection(provider, node))}
        arithmetic: set[Node] = set()
        if provider.description.host_shape_arithmetic:
            arithmetic = self._shape_arithmetic.find(graph).intersection(nodes) - withheld.keys()
            withheld |= dict.fromkeys(arithmetic, _SERVES_OTHERS)
        offered = [node for node in nodes if node not in withheld]
        answers = provider.capability(graph, offered) if offered else []

        wanted = [each for each in answers if isinstance(each, Claim)]
        claims, dropped = settle(graph, wanted, set(offered), settled)
        taken = {node for claim in claims for node in claim.nodes}
        on_host = worth_keeping(graph, arithmetic, taken) if arithmetic else []
        claims += [Claim(node, tag=ON_HOST, precision="model") for node in on_host]
        taken.update(on_host)

        given = {each.node: str(each.reason) for each in answers if isinstance(each, Refusal)}
        given |= {node: each.reason for each in dropped for node in each.claim.nodes}
        given |= withheld
        reasons = {node: given.get(node, _NO_REASON) for node in nodes if node not in taken}
        return _Answer(graph, claims, reasons, dropped, set(withheld))

    def _objection(self, provider: Provider, node: Node) -> str | None:
        return self._bans.get((provider, node)) or self._rules.objection(provider.name, node)

    def _body_of(self, author: Provider | None, node: Node, graph: Graph) -> Graph | None:
        if (author, node) not in self._bodies:
            self._bodies[author, node] = self._expand(author, node, graph)
        return self._bodies[author, node]


def _holds_work(node: Node) -> bool:
    return any(body.nodes for body in node.bodies())


def _too_deep(author: Provider | None, node: Node) -> Error:
    depth, name = f"more than {MAX_FUNCTION_DEPTH} levels deep", node.origin or node.name
    if author is None:
        return InvalidModel(f"functions call each other {depth}", node=name)
    cause = f"its decompositions lead to each other {depth}, at {node.op}"
    return ProviderError(cause, node=name, provider=author.name)
