"""Infers the operators that have bodies: what goes into a body, and what comes out of the node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.types import DataType, OptionalType, SequenceType, TensorType, without_shapes
from epkit_graph.ops.facts import TENSOR_KINDS, Dims, Fact, Inputs, Size, either, kinds_of

Inferred: TypeAlias = tuple[Mapping[str, Graph], Sequence[Fact]]
"""A node's refined bodies, by attribute, and the facts about its outputs."""

_MAX_GUESSES = 3
# Each guess walks all the inner bodies again, so deep nests would take exponential time.
_MAX_GUESSING_DEPTH = 2


class BodyRefiner(Protocol):
    depth: int

    def body(self, graph: Graph, inputs: Sequence[Fact]) -> tuple[Graph, list[Fact]]:
        """The refined body and the facts about its outputs, given those about its inputs."""


def infer_with_bodies(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    return _RULES.get(node.op, _unknown)(node, inputs, refiner)


def taken_branch(node: Node, inputs: Inputs) -> Graph | None:
    """The branch that an If always takes."""
    condition = inputs[0].entries if node.op == "If" and inputs[0] else None
    if condition is None or len(condition) != 1 or not isinstance(condition[0], int):
        return None
    name = "then_branch" if condition[0] else "else_branch"
    return _checked_body(node, name, 0, len(node.outputs))


def _if(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    bodies, results = {}, []
    for name in ("then_branch", "else_branch"):
        bodies[name], facts = refiner.body(_checked_body(node, name, 0, len(node.outputs)), [])
        results.append(facts)
    for first, second in zip(*results, strict=True):
        _check_same_type(first, second, "the branches of an If give")
    return bodies, list(map(either, *results))


def _loop(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    initial = [fact or Fact(None) for fact in inputs[2:]]
    if len(node.outputs) < len(initial):
        raise InvalidModel(f"a Loop that carries {len(initial)} values needs as many outputs")
    body = _checked_body(node, "body", 2 + len(initial), 1 + len(node.outputs))
    counter = Fact(TENSOR_KINDS[DataType.INT64], (1,) if body.inputs[0].shape == (1,) else ())
    condition = Fact(TENSOR_KINDS[DataType.BOOL])
    refined, final, results = _settle(refiner, body, [counter, condition], initial, [], skipped=1)
    if results[0].kind not in (None, condition.kind):
        raise InvalidModel(f"the condition of a Loop must be a bool, not a {results[0].kind}")
    stacked = [_stacked(fact, 0, Size()) for fact in results[1 + len(initial) :]]
    return {"body": refined}, [*final, *stacked]


def _scan(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    is_batched = node.version < 9
    facts = [fact or Fact(None) for fact in inputs[is_batched:]]
    scanned = node.attributes["num_scan_inputs"]
    carried = len(facts) - scanned
    if scanned < 1 or not 0 <= carried <= len(node.outputs):
        raise InvalidModel(f"num_scan_inputs={scanned} does not fit the node's inputs and outputs")
    body = _checked_body(node, "body", len(facts), len(node.outputs))
    if is_batched:
        refined, results = refiner.body(body, [Fact(fact.kind) for fact in facts])
        return {"body": refined}, [Fact(fact.kind) for fact in results]

    input_axes = _axes(node, "scan_input_axes", scanned)
    output_axes = _axes(node, "scan_output_axes", len(node.outputs) - carried)
    slices, lengths = zip(*map(_sliced, facts[carried:], input_axes), strict=True)
    refined, final, results = _settle(refiner, body, [], facts[:carried], slices, skipped=0)
    pairs = zip(results[carried:], output_axes, strict=True)
    return {"body": refined}, [*final, *(_stacked(fact, axis, lengths[0]) for fact, axis in pairs)]


def _sequence_map(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    body = _checked_body(node, "body", len(inputs), len(node.outputs))
    kinds = kinds_of(inputs)
    elements = [Fact(kind.element if isinstance(kind, SequenceType) else kind) for kind in kinds]
    refined, results = refiner.body(body, elements)
    return {"body": refined}, [Fact(SequenceType(fact.kind)) for fact in results]


def _unknown(node: Node, inputs: Inputs, refiner: BodyRefiner) -> Inferred:
    bodies = {
        name: refiner.body(body, [Fact(without_shapes(each.type)) for each in body.inputs])[0]
        for name, body in node.attributes.items()
        if isinstance(body, Graph)
    }
    return bodies, [Fact(None) for _ in node.outputs]


def _settle(
    refiner: BodyRefiner,
    body: Graph,
    before: Sequence[Fact],
    initial: Sequence[Fact],
    after: Sequence[Fact],
    skipped: int,
) -> tuple[Graph, list[Fact], list[Fact]]:
    """Find facts about the carried values that hold in every iteration.

    Guess that they keep their first shapes, and weaken the guess until the body confirms it.
    Returns the body, the carried values after the last iteration, and the body's outputs.
    """
    carried = list(map(_entering, initial, body.inputs[len(before) :]))
    guesses = _MAX_GUESSES if refiner.depth < _MAX_GUESSING_DEPTH else 0
    while True:
        if guesses == 0:
            carried = [Fact(fact.kind) for fact in carried]
        guesses -= 1
        # A carried size may change between iterations, so it equals no other size.
        entering = [Fact(fact.kind, _renewed(fact.dims)) for fact in carried]
        refined, results = refiner.body(body, [*before, *entering, *after])
        leaving = results[skipped : skipped + len(carried)]
        for first, second in zip(entering, leaving, strict=True):
            _check_same_type(first, second, "a value that is carried between iterations is both")
        weakened = list(map(either, entering, leaving))
        if all(_pattern(a) == _pattern(b) for a, b in zip(entering, weakened, strict=True)):
            pairs = zip(leaving, carried, strict=True)
            final = [Fact(last.kind or fact.kind, _renewed(fact.dims)) for last, fact in pairs]
            return refined, final, results
        carried = weakened


def _entering(initial: Fact, declared: Value) -> Fact:
    if isinstance(declared.type, OptionalType) and not isinstance(initial.kind, OptionalType):
        return Fact(
            OptionalType(initial.kind)
        )  # A plain initial value may become an empty optional.
    return Fact(initial.kind or without_shapes(declared.type), initial.dims)


def _pattern(fact: Fact) -> list[int | None] | None:
    return None if fact.dims is None else [d if isinstance(d, int) else None for d in fact.dims]


def _renewed(dims: Dims | None) -> Dims | None:
    return dims and tuple(dim if isinstance(dim, int) else Size() for dim in dims)


def _sliced(fact: Fact, axis: int) -> tuple[Fact, int | Size]:
    if fact.dims is None or not -len(fact.dims) <= axis < len(fact.dims):
        return Fact(fact.kind), Size()
    dims = list(fact.dims)
    length = dims.pop(axis)
    return Fact(fact.kind, tuple(dims)), length


def _stacked(fact: Fact, axis: int, length: int | Size) -> Fact:
    dims = _renewed(fact.dims)
    if dims is None or not -len(dims) - 1 <= axis <= len(dims):
        return Fact(fact.kind)
    axis %= len(dims) + 1
    return Fact(fact.kind, (*dims[:axis], length, *dims[axis:]))


def _axes(node: Node, name: str, count: int) -> Sequence[int]:
    axes: Sequence[int] = node.attributes.get(name) or (0,) * count
    if len(axes) != count:
        raise InvalidModel(f"{name} has {len(axes)} entries where {count} are needed")
    return axes


def _checked_body(node: Node, name: str, inputs: int, outputs: int) -> Graph:
    body: Graph = node.attributes[name]
    if (len(body.inputs), len(body.outputs)) != (inputs, outputs):
        raise InvalidModel(
            f"the {name} of this {node.op} must have {inputs} inputs and {outputs} outputs, "
            f"not {len(body.inputs)} and {len(body.outputs)}"
        )
    return body


def _check_same_type(first: Fact, second: Fact, subject: str) -> None:
    are_tensors = isinstance(first.kind, TensorType) and isinstance(second.kind, TensorType)
    if are_tensors and first.kind != second.kind:
        raise InvalidModel(f"{subject} {first.kind} and {second.kind}")


_RULES: Mapping[str, Callable[[Node, Inputs, BodyRefiner], Inferred]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _sequence_map,
}
