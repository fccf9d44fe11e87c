"""How the lengths of a model's axes follow from the named dimensions of its inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from epkit_graph.infer.refine import refine
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.types import Dim, TensorType, ValueType
from epkit_graph.load.model import Model

Terms: TypeAlias = tuple[int | str, ...]
"""The parts that lie one after another along an axis: numbers, and the names of dimensions."""

_APPENDS_TO_CACHE = "com.microsoft.GroupQueryAttention"
_PAST_KEY, _LAST_KEYS = 3, 5
_CACHE_AXIS = 2
_KEEP_SHAPE = frozenset({"Cast", "Identity"})
_MAX_PARTS = 256
# Sizes to try inference with. The first suits a stack of strided convolutions. The others are odd,
# so that a length which is rounded up does not pass for the dimension itself.
_STEADY_SIZE = 256
_TRIAL_SIZES = (131, 1031)


class Length(NamedTuple):
    """The length of an output's axis.

    Attributes:
        at_least: An input and one of its axes. The output is a cache that has this capacity.
    """

    terms: Terms
    at_least: tuple[str, int] | None = None


class Decoder(NamedTuple):
    """An attention that appends its tokens to a cache, ending at the sum of a mask.

    Attributes:
        tokens: The dimension of the new tokens, if known.
        mask: The input, if the position does come from one. Its second axis is `total`.
    """

    node: str
    tokens: Dim
    mask: str | None
    total: Dim


class Lengths:
    """Answers for one model, of which the dimensions `varying` are to change.

    Inference is believed first: with names, and where it loses them, with two sets of numbers.
    A model's own declarations may be stale, so they count only where inference knows nothing.

    Attributes:
        sums: For each name on an input, its parts. Most names are their own only part.
    """

    def __init__(
        self, model: Model, input_types: Mapping[Value, ValueType], varying: Collection[str]
    ) -> None:
        self._model = model
        self._input_types = input_types
        self._varying = frozenset(varying)
        self._trials: dict[int | None, dict[str, Value]] = {}
        self._graph = graph = self._refine(input_types)
        names = [dim for each in graph.inputs for dim in each.shape or () if isinstance(dim, str)]
        self._fixed = {
            name: size
            for given, entered in zip(model.graph.inputs, graph.inputs, strict=True)
            for name, size in zip(given.shape or (), entered.shape or (), strict=False)
            if isinstance(name, str) and isinstance(size, int) and name not in names
        }
        self.sums = {name: self._read_sum(name, names) or (name,) for name in names}
        for value, declared in zip(graph.outputs, model.declared_outputs, strict=True):
            for axis, name in enumerate(_declared_shape(value, declared) or ()):
                if isinstance(name, str) and name in self.sums:
                    self._learn(name, self._inferred(value, axis) or ())

    def parts_of(self, term: int | str) -> Terms:
        return self.sums.get(term, (term,)) if isinstance(term, str) else (term,)

    def of_output(self, index: int) -> list[Length | None] | None:
        """For each axis its length, or `None` if that is unknown; `None` if the rank is.

        An axis that does not change with the varying dimensions may have no terms.
        """
        value = self._graph.outputs[index]
        if not self._may_vary(value):
            return []
        declared = _declared_shape(value, self._model.declared_outputs[index])
        if declared is None:
            return None
        return [self._length(value, axis, dim) for axis, dim in enumerate(declared)]

    def decoders(self) -> Iterator[Decoder]:
        for node in _nodes_within(self._graph):
            if node.op == _APPENDS_TO_CACHE:
                yield self._decoder(node)
        for function in self._model.functions.values():
            for proto in function.proto.node:
                if f"{proto.domain}.{proto.op_type}" == _APPENDS_TO_CACHE:
                    yield Decoder(proto.name, None, None, None)

    def _learn(self, name: str, terms: Terms) -> None:
        """A name that a model gives to an input and to a concatenation stands for that sum."""
        if len(terms) > 1 and name not in terms and self.sums[name] != terms:
            self.sums[name] = terms
            self._trials.clear()

    def _length(self, value: Value, axis: int, declared: Dim) -> Length | None:
        if axis == _CACHE_AXIS and (cache := self._cache_length(value)):
            return cache
        if terms := self._inferred(value, axis):
            return Length(self._expanded(terms))
        if self._tried(None, value, axis) is not None:
            return Length(())
        claimed = (declared,) if isinstance(declared, int) else self._read_sum(declared, self.sums)
        if claimed and self._is_plausible(self._expanded(claimed), value, axis):
            return Length(self._expanded(claimed))
        return None

    def _inferred(self, value: Value, axis: int) -> Terms | None:
        terms: list[int | str] = []
        waiting = [value]
        while waiting and len(terms) + len(waiting) <= _MAX_PARTS:
            part = waiting.pop()
            node = self._graph.producer(part)
            if _dim(part, axis) is None and node and _passes_on(node, axis):
                waiting += reversed(list(node.reads()))
            elif (dim := self._named(part, axis)) is not None:
                terms.append(dim)
            else:
                return None
        return None if waiting else tuple(terms)

    def _named(self, value: Value, axis: int) -> Dim:
        """The number or the one dimension that an axis is as long as."""
        if (dim := _dim(value, axis)) is not None:
            return dim
        found = [self._tried(size, value, axis) for size in _TRIAL_SIZES]
        for name in self.sums:
            if found == [self._total(self.sums[name], size) for size in _TRIAL_SIZES]:
                return name
        return None

    def _is_plausible(self, terms: Terms, value: Value, axis: int) -> bool:
        found = [self._tried(size, value, axis) for size in _TRIAL_SIZES]
        if self._varying.isdisjoint(terms):
            return len(set(found) - {None}) <= 1
        pairs = zip(found, _TRIAL_SIZES, strict=True)
        return all(each in (None, self._total(terms, size)) for each, size in pairs)

    def _tried(self, size: int | None, value: Value, axis: int) -> int | None:
        """An axis's length if the varying dimensions are about this size, or are left unknown."""
        if size not in self._trials:
            trial = self._refine(
                {
                    given: TensorType(each.dtype, tuple(self._sized(d, size) for d in each.shape))
                    for given, each in self._input_types.items()
                    if isinstance(each, TensorType) and each.shape is not None
                }
            )
            values = (*(each for node in trial.nodes for each in node.reads()), *trial.outputs)
            self._trials[size] = {each.name: each for each in values}
        dim = _dim(self._trials[size].get(value.name), axis)
        return dim if isinstance(dim, int) else None

    def _sized(self, dim: Dim, size: int | None) -> Dim:
        terms = self._expanded((_STEADY_SIZE if dim is None else dim,))
        if size is None and not self._varying.isdisjoint(terms):
            return dim
        return self._total(terms, size or 0)

    def _total(self, terms: Terms, size: int) -> int:
        """The sum of the terms in a trial, in which no two dimensions have the same size."""
        sizes = {
            name: size + 2 * index if name in self._varying else _STEADY_SIZE + 32 * index
            for index, name in enumerate(self.sums, 1)
        }
        return sum(t if isinstance(t, int) else sizes.get(t, _STEADY_SIZE) for t in terms)

    def _expanded(self, terms: Terms) -> Terms:
        return tuple(part for term in terms for part in self.parts_of(term))

    def _read_sum(self, text: str | None, names: Collection[str]) -> Terms | None:
        """The parts of a name such as `"past + sequence"`, if each is a number or is known."""
        known: dict[str, int | str] = {**self._fixed, **{name: name for name in names}}
        words = [word.strip() for word in (text or "").split("+")]
        if all(word in known or word.isdecimal() for word in words):
            return tuple(known[word] if word in known else int(word[:20]) for word in words)
        return (known[text],) if text is not None and text in known else None

    def _refine(self, input_types: Mapping[Value, ValueType]) -> Graph:
        return refine(self._model.graph, input_types=input_types, functions=self._model.functions)

    def _may_vary(self, output: Value) -> bool:
        reached, waiting = {output}, [output]
        while waiting:
            value = waiting.pop()
            if node := self._graph.producer(value):
                waiting += (new := set(node.reads()) - reached)
                reached |= new
            elif not self._varying.isdisjoint(
                self._expanded(tuple(filter(None, value.shape or ())))
            ):
                return True
        return False

    def _cache_length(self, present: Value) -> Length | None:
        """A cache keeps its capacity for as long as the whole sequence fits in it."""
        node = self._graph.producer(present)
        if node is None or node.op != _APPENDS_TO_CACHE or present not in node.outputs[1:3]:
            return None
        past = node.input(_PAST_KEY + node.outputs.index(present) - 1)
        total = self._decoder(node).total
        if past is None or past not in self._graph.inputs or total is None:
            return None
        if len(self.parts_of(total)) > 1:  # Its declared name will say the same.
            return None
        if node.attributes.get("sliding_window_cache"):  # It drops old keys, and never grows.
            return Length(self._inferred(past, _CACHE_AXIS) or ())
        return Length((total,), (past.name, _CACHE_AXIS))

    def _decoder(self, node: Node) -> Decoder:
        source, is_summed = node.input(_LAST_KEYS), False
        while step := self._graph.producer(source):
            variables = [value for value in step.reads() if not value.is_constant]
            source = variables[0] if len(variables) == 1 else None
            is_summed |= step.op == "ReduceSum"
        tokens = self._named(next(node.reads()), 1)
        if is_summed and source and source in self._graph.inputs and source.rank == 2:
            return Decoder(node.name, tokens, source.name, _dim(source, 1))
        return Decoder(node.name, tokens, None, None)


def _declared_shape(value: Value, declared: ValueType | None) -> tuple[Dim, ...] | None:
    """What the model says of each axis, with the rank that inference gives if they differ."""
    shape = declared.shape if isinstance(declared, TensorType) else None
    if value.rank is None or (shape is not None and len(shape) == value.rank):
        return shape
    return (None,) * value.rank


def _dim(value: Value | None, axis: int) -> Dim:
    shape = value.shape if value else None
    return shape[axis] if shape and axis < len(shape) else None


def _passes_on(node: Node, axis: int) -> bool:
    """Whether an axis of the result is that of the inputs, one after another."""
    if node.op != "Concat":
        return node.op in _KEEP_SHAPE
    rank = next(node.writes()).rank or 0
    return node.attributes.get("axis", 1) in (axis, axis - rank)


def _nodes_within(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies():
            yield from _nodes_within(body)
