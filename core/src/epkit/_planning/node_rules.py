"""Keeping nodes off providers: by the user's pins and exclusions, and after measuring."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from epkit._planning.interface import NodeRule
from epkit._planning.placement import Move
from epkit._plugins.plugin import suggest
from epkit.errors import InvalidOption
from epkit.sdk import Graph, Node
from epkit_graph.ops import microsoft
from epkit_graph.ops.schemas import find_operator, newest_opset

_MOVED = "the model was measured to be faster with these nodes on the next providers"


def resolve(rules: Iterable[NodeRule], graph: Graph) -> tuple[NodeRule, ...]:
    """The rules, each with the exact names of all the model's nodes that it covers."""
    nodes = {node.name: node for node in _with_bodies(graph.nodes)} if rules else {}
    ops = {node.op for node in nodes.values()}
    resolved = []
    for rule in rules:
        for op in sorted(rule.ops - ops):
            if not (op.isascii() and _is_operator(op)):
                raise InvalidOption(f"there is no operator {op!r}{suggest(op, ops)}")
        names = {name for name, node in nodes.items() if node.op in rule.ops}
        for pattern in sorted(rule.names):
            names.update(_matches(pattern, nodes))
        resolved.append(replace(rule, names=frozenset(names)))
    return tuple(resolved)


class NodeRules:
    """Says which nodes a provider is not offered.

    Args:
        rules: As `resolve` gave them. A later one overrides an earlier one.
        usable: A pin to any other provider is lifted. That provider has had its own warning.
    """

    def __init__(
        self, rules: Sequence[NodeRule], moves: Iterable[Move], usable: Collection[str]
    ) -> None:
        self._rules = [rule for rule in rules if not rule.pins or rule.provider in usable]
        self._moved = {(move.source, name) for move in moves for name in move.nodes}

    def objection(self, provider: str, node: Node) -> str | None:
        """Why the provider must not have the node, which includes all that is in its bodies."""
        if not self._rules and not self._moved:
            return None
        objections = (self._own_objection(provider, each) for each in _with_bodies([node]))
        return next(filter(None, objections), None)

    def _own_objection(self, provider: str, node: Node) -> str | None:
        name = node.origin or node.name
        for rule in reversed(self._rules):
            if name not in rule.names and node.op not in rule.ops:
                continue
            if rule.pins:
                return None if rule.provider == provider else f"it is pinned to {rule.provider!r}"
            if rule.provider == provider:
                return "the session's options exclude it"
        return _MOVED if (provider, name) in self._moved else None


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies():
            yield from _with_bodies(body.nodes)


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    if found := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
        return found
    raise InvalidOption(f"the model has no node {pattern!r}{suggest(pattern, names)}")


def _is_operator(op: str) -> bool:
    """Options may be shared between models, so only a name that means nothing is an error."""
    domain, _, op_type = op.rpartition(".")
    node = Node(op, op_type, domain, newest_opset(domain) or 1, (), (), {})
    return bool(find_operator(domain, op_type, node.version) or microsoft.schema_of(node))
