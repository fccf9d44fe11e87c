"""Telling a mask from any other number that is beyond HTP's range.

A mask is so negative that Softmax and its kin ignore what it is added to. It can be saturated,
provided that every path from it ends in such an operator, or in a result that has it unchanged.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, Graph, Node, Value
from epkit_qnn._floats import Floats
from epkit_toolkit import operands

_MOVES = frozenset(
    {
        *("Concat", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
        *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    }
)
_CARRIES = _MOVES | {"Add", "Pad", "ScatterElements", "ScatterND", "Sum", "Trilu", "Where"}
_FLOATS = (DataType.FLOAT, DataType.FLOAT16)
_MIXES = ("Add", "Clip", "Div", "Max", "Min", "Mul", "Sub", "Sum")
_CASTS = ("Cast", "CastLike")
_COMPARES = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_IGNORES_LOWEST = frozenset({"ArgMax", "Exp", "Relu", "Sigmoid", "Softmax", "Tanh"})
_READS_SHAPE = ("Shape", "Size")
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}

OPERATORS = frozenset(
    {
        *(*_CARRIES, *_CASTS, *_COMPARES, *_IGNORES_LOWEST, *_READS_SHAPE, *_ARITHMETIC),
        *("Clip", "ConstantOfShape", "Div", "Max", "Min", "Neg", "ReduceMax"),
    }
)
"""Those whose constants are judged here."""

_SMALLEST_FACTOR = 1 / 64
_MAX_FACTORS = 4
_MAX_DEPTH = 12


class _Huge(NamedTuple):
    """A number beyond the range, as it is in some of a tensor's elements.

    Attributes:
        number: What the model has.
        is_fed: It comes from an input.
        is_mixed: Arithmetic has changed its saturated form, which the host then cannot recognise.
        is_scaled: It has been multiplied, which leaves less of its saturated form.
        is_peak: It is the largest of a row, and so is there only if the whole row is hidden.
    """

    number: float
    is_fed: bool = False
    is_mixed: bool = False
    is_scaled: bool = False
    is_peak: bool = False

    def negated(self) -> _Huge:
        return self._replace(number=-self.number)


_Use: TypeAlias = tuple[Node, int, _Huge]
"""A node, and the index of an input in which it is given the number."""

_Fate: TypeAlias = _Huge | Literal["ignored", "matters"]


class Masks:
    """What becomes of the huge constants of a graph.

    Attributes:
        paths: For each mask, the nodes that it gets to.
        unfit: The nodes on the paths of those that are no masks.
        switches: The inputs that masks are multiplied by, which must hold only 0 and 1.
        restored: The outputs in which the host must put a mask back, and its number.
    """

    def __init__(self, graph: Graph, floats: Floats) -> None:
        self._graph = graph
        self._floats = floats
        self.paths: list[set[Node]] = []
        self.unfit: set[Node] = set()
        self.switches: set[Value] = set()
        self.restored: dict[Value, float] = {}
        for node in graph.nodes:
            for index, array in _float_constants(node) if node.op in OPERATORS else ():
                if not floats.holds(array) and (numbers := floats.excess(array)):
                    starts = [(node, index, _Huge(end(numbers))) for end in (min, max)]
                    self._judge(starts, is_saturable=floats.saturated(array) is not None)

    def ceiling_as_mask(self, feed: Value) -> float | None:
        """The number from which on down an input can be saturated, if there is one."""
        for ceiling in (-self._floats.largest, -math.inf):  # The graph may compare with the second.
            starts = [(*use, _Huge(ceiling, is_fed=True)) for use in self._uses(feed)]
            _, matters = self._follow(starts, is_saturable=True)
            if not matters:
                return ceiling
        return None

    def picked_into(self, feed: Value) -> dict[Value, bool] | None:
        """The outputs that show all that is used of an input, and whether each is computed with.

        A decoder's cache has such outputs, and so its unused rows may hold anything.
        """
        graph, outputs, waiting, seen = self._graph, {}, [feed], {feed}
        while waiting:
            readers = graph.consumers(value := waiting.pop())
            casts = (
                node.output() for node in readers if node.op in _CASTS and node.input(0) is value
            )
            shown = (x for x in (value, *casts) if x and x.dtype in _FLOATS and graph.is_output(x))
            if output := next(shown, None):
                has_other_readers = output is not value and len(readers) > 1
                outputs[output] = has_other_readers or bool(graph.consumers(output))
                continue
            for node in (node for node in readers if node.op not in _READS_SHAPE):
                if node.op not in (*_MOVES, *_CASTS) or next(node.writes()).dtype not in _FLOATS:
                    return None
                waiting += set(node.writes()) - seen
                seen.update(node.writes())
        return outputs

    def _judge(self, starts: list[_Use], *, is_saturable: bool) -> None:
        reached, matters = self._follow(starts, is_saturable=is_saturable)
        if matters:  # A row's peak is seldom huge, so what reads one can wait for a run to fail.
            self.unfit.update(node for node, _, huge in reached if not huge.is_peak)
        else:
            self.paths.append({node for node, _, _ in reached})

    def _follow(self, starts: list[_Use], *, is_saturable: bool) -> tuple[set[_Use], bool]:
        """Each input of a node that the number gets to, and whether its size matters anywhere."""
        waiting, reached, matters = starts.copy(), set(starts), False
        while waiting:
            node, index, huge = waiting.pop()
            fate = self._fate(node, index, huge)
            if fate == "matters":
                matters = True
                fate = huge if node.op == "Mul" else fate  # The product is probably huge too.
            if isinstance(fate, _Huge):
                outputs = filter(self._graph.is_output, node.writes())
                matters |= not (is_saturable and all(self._restores(x, fate) for x in outputs))
                later = {(*use, fate) for value in node.writes() for use in self._uses(value)}
                waiting += later - reached
                reached |= later
        return reached, matters

    def _restores(self, output: Value, huge: _Huge) -> bool:
        if huge.is_fed or huge.is_mixed:
            return False
        return self.restored.setdefault(output, huge.number) == huge.number

    def _uses(self, value: Value) -> Iterator[tuple[Node, int]]:
        for node in self._graph.consumers(value):
            indices = [index for index, each in enumerate(operands(node)) if each is value]
            yield from ((node, index) for index in indices or [0])  # A body may read it.

    def _fate(self, node: Node, index: int, huge: _Huge) -> _Fate:
        op, is_low = node.op, huge.number < 0
        others = [each for at, each in enumerate(operands(node)) if each and at != index]
        if op in _READS_SHAPE or (op in _IGNORES_LOWEST and is_low):
            return "ignored"
        if op in _CASTS:
            dtype = next(node.writes()).dtype
            if index == 1 or dtype is DataType.BOOL:
                return "ignored"
            return huge if dtype in _FLOATS else "matters"
        if op in _COMPARES:
            rivals = self._excess(others[0])
            is_same = rivals == {huge.number} and not huge.is_scaled
            return "ignored" if not rivals or is_same or huge.is_peak else "matters"
        if op in _MIXES:
            huge = huge._replace(is_mixed=True)
        if op == "Sub" and index == 1:  # A spelt-out softmax subtracts each row's peak.
            return "ignored" if huge.is_peak else huge.negated()
        if op in _CARRIES or op in ("ConstantOfShape", "Sub"):
            return huge if node.attributes.get("reduction", "none") == "none" else "matters"
        if op == "Neg":
            return huge.negated()
        if op == "ReduceMax" and is_low:
            return huge._replace(is_peak=True)
        if op in ("Clip", "Max", "Min"):
            return "ignored" if self._is_bounded(node, index, is_low) else huge
        if op == "Mul" and (others[0].is_constant or not huge.is_fed):
            return _scaled(huge, self._possible(others[0], 0))
        if op == "Div" and index == 0 and others[0].is_constant:
            divisors = self._possible(others[0], 0) or {0}
            return _scaled(huge, {1 / each for each in divisors}) if all(divisors) else "matters"
        return "matters"

    def _is_bounded(self, node: Node, index: int, is_low: bool) -> bool:
        """Whether a Clip, a Max or a Min gives another operand in place of the huge one."""
        given = dict(enumerate(operands(node)))
        if node.op == "Clip":
            bound = 1 if is_low else 2
            if index:
                return index == bound
            rivals = [given.get(bound)]
        elif is_low != (node.op == "Max"):
            return False
        elif (own := given.pop(index)) and own.is_constant:
            return True
        else:
            rivals = list(given.values())
        return any(each and each.is_constant and not self._excess(each) for each in rivals)

    def _excess(self, value: Value) -> set[float]:
        return set() if value.constant is None else self._floats.excess(value.constant)

    def _possible(self, value: Value | None, depth: int) -> set[float] | None:
        """The few numbers that a tensor can hold, if its inputs are switches. Else `None`."""
        if value is None or depth > _MAX_DEPTH:
            return None
        node = self._graph.producer(value)
        found: set[float] = {0, 1}
        if value.constant is not None:
            found = set(np.unique(value.constant)[: _MAX_FACTORS + 1].tolist())
        elif value.dtype is DataType.BOOL:
            return found
        elif node is None:
            self.switches.add(value)
        else:
            data = {"Concat": node.inputs, "Where": node.inputs[1:]}.get(node.op, node.inputs[:1])
            if node.op in _ARITHMETIC:
                data = node.inputs
            elif node.op not in (*_MOVES, *_CASTS, "Where"):
                return None
            sets = [each for source in data if (each := self._possible(source, depth + 1))]
            if len(sets) < len(data):
                return None
            found = set().union(*sets)
            if node.op in _ARITHMETIC:
                found = set(itertools.starmap(_ARITHMETIC[node.op], itertools.product(*sets)))
        return found if len(found) <= _MAX_FACTORS else None


def _scaled(huge: _Huge, factors: set[float] | None) -> _Fate:
    if not factors or (0 in factors and (huge.is_fed or math.isinf(huge.number))):  # 0 * inf
        return "matters"
    factors = factors - {0}
    if factors and max(factors) < 0:
        huge, factors = huge.negated(), {-factor for factor in factors}
    if factors <= {1}:
        return huge
    stays_huge = min(factors) >= _SMALLEST_FACTOR and not huge.is_scaled
    return huge._replace(is_scaled=True) if stays_huge else "matters"


def _float_constants(node: Node) -> Iterator[tuple[int, Array]]:
    if node.op == "ConstantOfShape":
        arrays: list[Array | None] = [np.asarray(node.attributes.get("value", 0))]
    else:
        arrays = [
            each.constant if each and each.dtype in _FLOATS else None for each in operands(node)
        ]
    for index, array in enumerate(arrays):
        if array is not None and array.dtype.kind == "f":
            yield index, array
