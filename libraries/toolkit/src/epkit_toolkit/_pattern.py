"""Patterns that an author writes as an expression, for fusions of their own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Claim, DataType, Graph, Node, Value
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.ops.operands import operands
from epkit_graph.support.frozen import frozen
from epkit_toolkit._fusions import Fusion
from epkit_toolkit._limits import (
    AttributeLimits,
    Limit,
    attribute_limits,
    fits,
    is_single_value,
    rank_fault,
    type_fault,
)
from epkit_toolkit._matching import Matcher, Mismatch, broadcasts_into, changes_nothing
from epkit_toolkit._replacement import Replacement
from epkit_toolkit._specification import (
    Opsets,
    age_refusal,
    attribute_refusal,
    attributes_at,
    history,
    opset_of,
)

# Max and Min are among them, although the order decides which of two zeros or NaNs they give.
_COMMUTATIVE = frozenset(
    {"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal"}
    | {"Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"}
)


@frozen()
class Capture:
    """An input of a pattern, with conditions. A plain string is a capture without any.

    Wherever one name appears, it stands for the same value.

    Attributes:
        ranks: A limit, as for an attribute.
        optional: The node may lack this input.
    """

    name: str
    constant: bool = False
    types: Collection[DataType] | None = None
    ranks: Limit = ...
    optional: bool = False

    def __str__(self) -> str:
        return self.name + "?" * self.optional


_Constant: TypeAlias = int | float | tuple[int | float, ...]
_Term: TypeAlias = "Op | Capture | _Constant | None"


class Op:
    """A node of a pattern. Wherever one such object appears, it stands for the same node.

    Args:
        ops: Its operator, or several to choose from.
        inputs: One for each of the node's `operands`: an `Op`, a `Capture` or its name, a number or
            a tuple of numbers for a constant with those contents, or `None` for an absent input.
            Those of a commutative operator match in any order.
        attributes: As in a support table. All others must be at their defaults. Each that may have
            several values becomes an attribute of the replacement.
        optional: If there is no such node, its first input takes its place.
        name: The replacement gets an attribute of this name, which holds the operator that matched.
            The node's own attributes are then prefixed with the name and `_`.
    """

    def __init__(
        self,
        ops: str | Iterable[str],
        *inputs: Op | Capture | str | _Constant | None,
        attributes: AttributeLimits = (),
        optional: bool = False,
        name: str | None = None,
    ) -> None:
        self._ops = (ops,) if isinstance(ops, str) else tuple(ops)
        self._inputs = [Capture(each) if isinstance(each, str) else each for each in inputs]
        self._limits = attribute_limits(attributes)
        self._optional, self._name = optional, name
        for each in self._inputs:
            if not isinstance(each, Op | Capture | int | float | tuple | None):
                raise TypeError(f"{each!r} cannot be an input of {self._ops[0]} in a pattern")
        if (optional or len(self._ops) > 1) and name is None:
            raise ValueError(f"{self} needs a name, by which the kernel is told what matched")
        if optional and not (inputs and isinstance(self._inputs[0], Op | Capture)):
            raise ValueError(f"{self} is optional, so its first input must be able to replace it")
        below = [each._depth for each in self._inputs if isinstance(each, Op)]
        self._depth: int = 1 + max(below, default=0)
        if self._depth > 2 * MAX_NESTING:
            raise ValueError(f"a pattern may be at most {2 * MAX_NESTING} nodes deep")

    def __str__(self) -> str:
        inputs = ", ".join(map(str, self._inputs))
        return f"{'|'.join(self._ops)}{'?' * self._optional}({inputs})"

    def _passed_attributes(self) -> dict[str, str]:
        """For each attribute that the replacement gets from the node, its name in the node."""
        prefix = f"{self._name}_" if self._name else ""
        varying = (name for name, limit in self._limits.items() if not is_single_value(limit))
        return {prefix + name: name for name in varying}


@frozen(kw_only=True)
class PatternMatch(Fusion):
    """A `Fusion` that a `Pattern` found.

    Attributes:
        values: The captures by name, without those that are absent.
        named: The nodes of the `Op`s that have a name, likewise.
    """

    values: Mapping[str, Value]
    named: Mapping[str, Node]

    @property
    def claim(self) -> Claim:
        """The claim on the nodes, with the tag that a `StepList` needs."""
        return Claim(*self.nodes, tag=self.replacement)


class Pattern:
    """Nodes that one node of the provider's own operator `op` can replace.

    Args:
        op: With a domain, such as `"mychip.Dense"`.
        result: The node that computes the pattern's one output.
        opset: The newest one that the author has read. Later versions of operators do not match.
        where: A further condition on the `PatternMatch`, such as one on shapes.

    Attributes:
        inputs: The names of the captures from left to right, which are the replacement's inputs.
        attributes: The names of the replacement's attributes.
    """

    def __init__(
        self,
        op: str,
        result: Op,
        *,
        opset: Opsets,
        where: Callable[[PatternMatch], bool] | None = None,
    ) -> None:
        if "." not in op.strip("."):
            raise ValueError(f"a pattern's operator needs a domain, as in 'mychip.{op}'")
        self.op = op
        self._result, self._opsets, self._where = result, opset, where
        terms = list(_terms(result, set()))
        self._nodes = [term for term in terms if isinstance(term, Op)]
        names = [node._name for node in self._nodes if node._name]
        if len(set(names)) < len(names):
            raise ValueError(f"two nodes of {op} have the same name")
        passed = (name for node in self._nodes for name in node._passed_attributes())
        self.inputs = tuple(dict.fromkeys(each.name for each in terms if isinstance(each, Capture)))
        self.attributes = tuple(dict.fromkeys([*names, *passed]))

    def __str__(self) -> str:
        return str(self._result)

    def find(
        self,
        graph: Graph,
        nodes: Iterable[Node],
        accepts: Callable[[Node], bool] = lambda replacement: True,
    ) -> Iterator[PatternMatch]:
        """The matches among `nodes` whose replacement the provider `accepts`. No two share a node.

        Nothing outside a match reads one of its inner values, and none is an output of the graph.
        """
        self._check_names()
        search = _Search(graph, set(nodes), self._opsets)
        order = {node: at for at, node in enumerate(graph.nodes)}
        # From the end, so that an optional last node is seen before the match without it.
        for anchor in reversed(graph.nodes):
            for found in search.op(self._result, anchor.output(), {}):
                match = self._match(graph, anchor, found, order)
                if match and accepts(match.replacement) and (not self._where or self._where(match)):
                    search.free.difference_update(match.nodes)
                    yield match
                    break

    def _check_names(self) -> None:
        for node in self._nodes:
            versions = {op: history(op, opset_of(op, self._opsets)) for op in node._ops}
            if unknown := [op for op in node._ops if "." not in op and not versions[op]]:
                raise ValueError(f"{self.op} has {unknown[0]}, which its opset does not have")
            known = {name for op in node._ops for each in versions[op] for name in each.attributes}
            if all(versions.values()) and (unknown := sorted(node._limits.keys() - known)):
                raise ValueError(f"{node} in {self.op} has no attribute {unknown[0]!r}")

    def _match(
        self, graph: Graph, anchor: Node, found: _Found, order: Mapping[Node, int]
    ) -> PatternMatch | None:
        attributes, output = self._attributes(found), anchor.output()
        ends_here = any(node is anchor for _, node in self._present(found))
        if not ends_here or attributes is None or output is None:
            return None
        values = {name: each for name in self.inputs if isinstance(each := found.get(name), Value)}
        matcher = Matcher(graph, anchor)
        for each in found.values():
            if isinstance(each, Node):
                matcher.take(each)
        try:
            nodes = tuple(sorted(matcher.finish(output, *values.values()), key=order.__getitem__))
        except Mismatch:
            return None
        domain, _, op_type = self.op.rpartition(".")
        wiring = tuple(map(values.get, self.inputs)), (output,)
        first = nodes[0]
        replacement = Replacement(
            first.name, op_type, domain, 1, *wiring, attributes, origin=first.origin
        )
        named = {op._name: node for op, node in self._present(found) if op._name}
        return PatternMatch(
            nodes=nodes, output=output, replacement=replacement, values=values, named=named
        )

    def _attributes(self, found: _Found) -> Mapping[str, Any] | None:
        """`None` if two nodes have different values for one attribute of the replacement."""
        attributes: dict[str, Any] = {}
        for op, node in self._present(found):
            own = attributes_at(node, opset_of(node.op, self._opsets))
            if op._name:
                attributes[op._name] = node.op
            for passed, name in op._passed_attributes().items():
                if not fits(own.get(name), attributes.setdefault(passed, own.get(name))):
                    return None
        return MappingProxyType({k: v for k, v in attributes.items() if v is not None})

    def _present(self, found: _Found) -> Iterator[tuple[Op, Node]]:
        return ((op, node) for op in self._nodes if isinstance(node := found.get(op), Node))


_Found: TypeAlias = Mapping[Op | str | Node, Node | Value | None]
"""What each `Op` and each capture's name stands for so far, and the copies that were skipped."""


class _Search:
    """Each method yields every way to extend `found`, so the caller can go on to the next."""

    def __init__(self, graph: Graph, free: set[Node], opsets: Opsets) -> None:
        self.free = free
        self._graph, self._opsets = graph, opsets

    def op(self, op: Op, value: Value | None, found: _Found) -> Iterator[_Found]:
        node = self._graph.producer(value)
        if node in self.free and node.output() is value:
            if found.get(op) is node:
                yield found
            elif op not in found and self._suits(op, node):
                yield from self._inputs(op, node, {**found, op: node})
        if op._optional and found.get(op) is None:
            yield from self._term(op._inputs[0], value, None, {**found, op: None})

    def _suits(self, op: Op, node: Node) -> bool:
        if node.op not in op._ops or node.version > (opset := opset_of(node.op, self._opsets)):
            return False
        return not (age_refusal(node, None) or attribute_refusal(node, op._limits, opset))

    def _inputs(self, op: Op, node: Node, found: _Found) -> Iterator[_Found]:
        values = operands(node)
        if any(values[len(op._inputs) :]):
            return
        orders = itertools.permutations(values) if node.op in _COMMUTATIVE else [values]
        for order in dict.fromkeys(orders):
            yield from self._each(list(itertools.zip_longest(op._inputs, order)), node, found)

    def _each(
        self, pairs: Sequence[tuple[_Term, Value | None]], reader: Node, found: _Found
    ) -> Iterator[_Found]:
        if not pairs:
            yield found
            return
        for extended in self._term(*pairs[0], reader, found):
            yield from self._each(pairs[1:], reader, extended)

    def _term(
        self, term: _Term, value: Value | None, reader: Node | None, found: _Found
    ) -> Iterator[_Found]:
        if isinstance(term, Op):
            yield from self.op(term, value, found)
            while (copy := self._graph.producer(value)) in self.free and changes_nothing(copy):
                value, found = copy.input(0), {**found, copy: copy}
                yield from self.op(term, value, found)
        elif isinstance(term, Capture):
            if found.get(term.name, value) is value and _captures(term, value):
                yield {**found, term.name: value}
        elif term is None or value is None:
            if term is None and value is None:
                yield found
        elif reader and _holds(value, term, reader):
            yield found


def _terms(term: _Term, seen: set[Op]) -> Iterator[_Term]:
    if isinstance(term, Op):
        if term in seen:
            return
        seen.add(term)
        for each in term._inputs:
            yield from _terms(each, seen)
    yield term


def _captures(capture: Capture, value: Value | None) -> bool:
    if value is None:
        return capture.optional
    if capture.constant and not value.is_constant:
        return False
    return not (type_fault(value, capture.types) or rank_fault(value, capture.ranks))


def _holds(value: Value, wanted: _Constant, reader: Node) -> bool:
    """Whether it is a constant with these contents. A number may not add axes by broadcasting."""
    if isinstance(wanted, tuple):
        has_shape = value.shape == (len(wanted),)
    else:
        others = (each for each in reader.reads() if each is not value)
        has_shape = value.shape == () or (
            set(value.shape or ()) == {1} and any(broadcasts_into(value, each) for each in others)
        )
    contents = value.constant if has_shape else None
    if contents is None or value.dtype is DataType.STRING:
        return False
    expected = np.ravel(wanted)
    if "INT" not in str(value.dtype).upper() and value.dtype is not DataType.BOOL:
        with np.errstate(over="ignore"):
            expected = expected.astype(contents.dtype)  # The model holds it rounded.
    return np.array_equal(contents.ravel(), expected)
