"""One pass over a graph that infers types and shapes, folds constants and drops dead nodes.

A shape that it infers is true in every run that succeeds, given the types of the inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TypeAlias

from epkit_graph.errors import InvalidModel, ProviderError
from epkit_graph.infer import control_flow, folding
from epkit_graph.infer.folding import Evaluate
from epkit_graph.infer.inference import attribute_key, infer_outputs
from epkit_graph.infer.rules import infer_entries
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.names import Names
from epkit_graph.ir.types import ValueType, without_shapes
from epkit_graph.load.building import NO_FUNCTIONS, Functions, captures_of, outer_values
from epkit_graph.load.calls import instantiate
from epkit_graph.ops import microsoft
from epkit_graph.ops.facts import Fact, both, kinds_of
from epkit_graph.ops.schemas import Operator, find_operator

Infer: TypeAlias = Callable[[Node], Sequence[ValueType | None] | None]
"""Gives the output types of an operator that onnx does not define. `None` passes."""


def refine(
    graph: Graph,
    *,
    input_types: Mapping[Value, ValueType] = MappingProxyType({}),
    constants: Mapping[Value, Value] = MappingProxyType({}),
    evaluate: Evaluate | None = None,
    infer: Infer | None = None,
    functions: Functions = NO_FUNCTIONS,
) -> Graph:
    """A graph that computes the same, with all that can be known ahead of a run worked out.

    Names and the order of inputs and outputs are kept. An If whose condition turns out constant
    is replaced by the nodes of its branch.

    Args:
        input_types: Narrower types for some of the inputs and captures.
        constants: Constants to put in place of some of the inputs and captures, which are dropped.
    """
    refiner = Refiner(evaluate, infer, functions)

    def enter(values: Iterable[Value]) -> tuple[Value, ...]:
        kept = []
        for value in values:
            if value in constants:
                refiner.bind(value, constants[value])
            else:
                kept.append(
                    Value(value.name, input_types[value]) if value in input_types else value
                )
                refiner.bind(value, kept[-1])
        return tuple(kept)

    inputs, captures = enter(graph.inputs), enter(graph.captures)
    nodes, outputs = refiner.run(graph)
    return Graph(graph.name, inputs, outputs, nodes, graph.opsets, captures)


class Refiner:
    """Maps each value of a graph, and of its bodies, to its replacement and its fact."""

    def __init__(
        self, evaluate: Evaluate | None, infer: Infer | None, functions: Functions
    ) -> None:
        self.depth = 0
        self._folder = folding.Folder(evaluate)
        self._infer = infer
        self._functions = functions
        self._known: dict[Value, tuple[Value, Fact]] = {}
        self._targets: dict[Value, Value] = {}
        self._never_folded: Collection[Value | None] = ()
        self._calls: dict[Hashable, list[ValueType | None]] = {}

    def bind(self, old: Value, new: Value) -> None:
        self._known[old] = (new, Fact.of(new))

    def run(
        self, graph: Graph, targets: Sequence[Value] | None = None, *, fold_outputs: bool = True
    ) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
        """The new nodes and outputs. With `targets`, those very values are the outputs."""
        if targets is not None:
            self._targets = dict(zip(graph.outputs, targets, strict=True))
        self._never_folded = () if fold_outputs else graph.outputs
        nodes: list[Node] = []
        self._walk(graph, nodes)

        outputs: dict[Value, Value] = {}
        names: Names | None = None
        for index, old in enumerate(graph.outputs):
            key = old if targets is None else targets[index]
            if key in outputs:
                continue
            new, fact = self._lookup(old)
            if targets is None and new.name == old.name:
                outputs[key] = new
            elif targets is None and new.is_constant:
                outputs[key] = dataclasses.replace(new, name=old.name)
            else:
                outputs[key] = Value(old.name, fact.type) if targets is None else key
                if outputs[key] is not new:
                    names = names or Names(node.name for node in nodes)
                    name = names.invent(f"{key.name}/Identity")
                    nodes.append(_identity(name, new, outputs[key], graph, graph.producer(old)))
        results = tuple(outputs[key] for key in (graph.outputs if targets is None else targets))
        return _live(nodes, results), results

    def body(self, graph: Graph, inputs: Sequence[Fact]) -> tuple[Graph, list[Fact]]:
        new_inputs = []
        for old, fact in zip(graph.inputs, inputs, strict=True):
            if fact.kind is None:
                fact = Fact(without_shapes(old.type))
            new_inputs.append(Value(old.name, fact.type))
            self._known[old] = (new_inputs[-1], fact)
        nodes: list[Node] = []
        self.depth += 1
        self._walk(graph, nodes)
        self.depth -= 1
        results = [self._lookup(old) for old in graph.outputs]
        outputs = tuple(value for value, _ in results)
        live = _live(nodes, outputs)
        captures = outer_values(new_inputs, live, outputs)
        refined = dataclasses.replace(
            graph, inputs=tuple(new_inputs), outputs=outputs, nodes=live, captures=captures
        )
        return refined, [fact for _, fact in results]

    def _lookup(self, old: Value) -> tuple[Value, Fact]:
        if old not in self._known:
            self.bind(old, old)
        return self._known[old]

    def _walk(self, graph: Graph, nodes: list[Node]) -> None:
        for node in graph.nodes:
            try:
                self._visit(node, graph, nodes)
            except InvalidModel as error:
                error.node = error.node or node.name
                raise

    def _visit(self, node: Node, graph: Graph, nodes: list[Node]) -> None:
        pairs = [self._lookup(old) if old else (None, None) for old in node.inputs]
        inputs = tuple([value for value, _ in pairs])
        facts = [fact for _, fact in pairs]
        is_call = (node.domain, node.op_type) in self._functions
        operator = None if is_call else find_operator(node.domain, node.op_type, node.version)

        attributes, captures = node.attributes, node.captures
        has_bodies = bool(attributes) and Graph in map(type, attributes.values())
        results: Sequence[Fact] = ()
        if has_bodies:
            if operator is not None:
                operator.check_types(kinds_of(facts[:1]))
            if branch := control_flow.taken_branch(node, facts):
                self._inline(node, branch, nodes)
                return
            bodies, results = control_flow.infer_with_bodies(node, facts, self)
            attributes = MappingProxyType({**attributes, **bodies})
            captures = captures_of(attributes)

        def successor(outputs: tuple[Value | None, ...]) -> Node:
            return Node(
                node.name,
                node.op_type,
                node.domain,
                node.version,
                inputs,
                outputs,
                attributes,
                captures,
                node.origin,
            )

        may_fold = node.output() not in self._never_folded
        if is_call:
            results = self._infer_call(successor(node.outputs))
        elif operator is None:
            results = self._infer_custom(successor(node.outputs))
        elif has_bodies:
            results = _completed(operator, facts, results)
        else:
            results = infer_outputs(operator, node, facts)
            if may_fold and len(results) == 1 and node.outputs[0] is not None:
                results[0].entries = infer_entries(node, facts, results[0])
                if constant := folding.from_entries(node.outputs[0].name, results[0]):
                    self.bind(node.outputs[0], constant)
                    return

        refined = successor(tuple(map(self._define, node.outputs, results)))
        is_foldable = operator is not None and not has_bodies and any(node.outputs)
        if may_fold and is_foldable and all(fact is None or fact.constant for fact in facts):
            written = [self._known[old][1] for old in node.writes()]
            if constants := self._folder.fold(refined, written, graph):
                for old, constant in zip(node.writes(), constants, strict=True):
                    self.bind(old, constant)
                return
        nodes.append(refined)

    def _define(self, old: Value | None, fact: Fact) -> Value | None:
        if old is None:
            return None
        if old.type is not None and (fact.kind is None or old.shape is not None):
            fact = both(fact, Fact.of_type(old.type))  # As declared, or as an earlier pass found.
        new = self._targets.get(old) or Value(old.name, fact.type)
        self._known[old] = (new, fact)
        return new

    def _inline(self, node: Node, branch: Graph, nodes: list[Node]) -> None:
        self._walk(branch, nodes)
        for old, result in zip(node.outputs, branch.outputs, strict=True):
            if old is not None:
                self._known[old] = self._lookup(result)

    def _infer_custom(self, node: Node) -> list[Fact]:
        """Providers come first, since one may know a newer form of a com.microsoft operator."""
        answer = self._infer(node) if self._infer else None
        types = list((microsoft.output_types(node) if answer is None else answer) or ())
        if not all(each is None or isinstance(each, ValueType) for each in types):
            raise ProviderError(f"epkit_infer must give types, not {types!r}", node=node.name)
        types += [None] * (len(node.outputs) - len(types))
        return [Fact.of_type(each) for each in types]

    def _infer_call(self, call: Node) -> list[Fact]:
        """Infer the outputs of a model's own function, once for each different way it is called."""
        # The body must see only what the cache key records about its inputs.
        entries = [Fact.of(value).entries if value else None for value in call.inputs]
        inputs = tuple(
            Value(value.name, value.type) if value and known is None else value
            for value, known in zip(call.inputs, entries, strict=True)
        )
        call = dataclasses.replace(call, inputs=inputs)
        given = tuple((value.type,) if value else None for value in inputs)
        attributes = repr(attribute_key(call.attributes)[0])
        key = (call.op, attributes, given, tuple(entries), tuple(map(bool, call.outputs)))
        if key not in self._calls or any(call.bodies()):
            body = instantiate(self._functions[call.domain, call.op_type], call, self._functions)
            inner = Refiner(None, self._infer, self._functions)
            inner._calls, inner.depth = self._calls, self.depth
            types = (value.type for value in inner.run(body)[1])
            self._calls[key] = [next(types) if value else None for value in call.outputs]
        return [Fact.of_type(each) for each in self._calls[key]]


def _completed(
    operator: Operator, inputs: Sequence[Fact | None], outputs: Sequence[Fact]
) -> list[Fact]:
    kinds = kinds_of(inputs)
    return [
        fact if fact.kind else Fact(operator.implied_type(index, kinds))
        for index, fact in enumerate(outputs)
    ]


def _identity(name: str, source: Value, target: Value, graph: Graph, origin: Node | None) -> Node:
    operator = find_operator("", "Identity", graph.opsets.get("", 1))
    version = operator.version if operator else 1
    origin_name = (origin.origin or origin.name) if origin else None
    return Node(name, "Identity", "", version, (source,), (target,), {}, origin=origin_name)


def _live(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[Node, ...]:
    needed: set[Value | None] = set(outputs)
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.inputs, node.captures)
            needed.discard(None)
    return tuple(reversed(live))
