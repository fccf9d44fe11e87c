"""Running pieces of a model on the tested side, and finding the nodes that are at fault."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import epkit
from epkit.sdk import DataType, Node
from epkit_tools._verify import rounding
from epkit_tools._verify.differences import Difference, Limit, difference
from epkit_tools._verify.pieces import Cutter, Piece, is_random, narrowed
from epkit_tools._verify.sessions import Outcome, Values, own_name
from epkit_tools._verify.source import Source, inputs_of, with_bodies
from epkit_tools._verify.tested import Died, Tested
from epkit_tools._verify.trusted import Trusted, inner_roundings

_DRAWS_OF_NOISE = 3
_HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})


class Placed:
    """Who ran each node of a graph in one run, with all that is in its bodies and functions."""

    def __init__(self, parts: Iterable[epkit.PlacedNode], served: Sequence[str]) -> None:
        self._served = served
        self._by_name: dict[str, list[epkit.PlacedNode]] = {}
        for part in parts:
            self._by_name.setdefault(own_name(part), []).append(part)

    def parts(self, node: Node) -> list[epkit.PlacedNode]:
        return [part for each in with_bodies([node]) for part in self._by_name.get(each.name, ())]

    def providers(self, node: Node) -> tuple[str, ...]:
        """In order of priority."""
        named = {part.provider for part in self.parts(node)}
        return tuple(provider for provider in self._served if provider in named)


class Fault(NamedTuple):
    piece: Piece
    error: Difference
    ill_conditioned: bool


@dataclass(frozen=True)
class Judge:
    """Holds pieces to the trusted side's results.

    Attributes:
        constants: The values that the tested side knows ahead of a run, given the feeds' shapes.
        tolerance: The user's, if any.
    """

    source: Source
    cutter: Cutter
    tested: Tested
    trusted: Trusted
    constants: Collection[str]
    tolerance: float | None

    def run(self, pieces: Sequence[Piece]) -> Outcome:
        """Run pieces that do not read each other's results, as one model."""
        nodes = [node for piece in pieces for node in piece]
        outputs = [value for piece in pieces for value in self.cutter.outputs_of(piece)]
        given = self.trusted.values(inputs_of(nodes))
        with self.source.written(nodes, outputs, given, self.constants) as (path, feeds):
            return self.tested.run_piece(path, feeds)

    def error_of(self, piece: Piece, results: Values, placed: Placed) -> Difference | None:
        """The first of the piece's results that is wrong."""
        if _types_in(piece) & _HALVES:
            # Halves may pass between nodes with more precision than the stored inputs have.
            expected = self.trusted.recompute(piece)
        else:
            expected = self.trusted.values(self.cutter.outputs_of(piece))
        found = self.with_rounding(piece, self.differences(piece, results, expected, placed))
        return next((each for each in found if not each.agrees), None)

    def differences(
        self, piece: Piece, actual: Values, expected: Values, placed: Placed
    ) -> list[Difference]:
        limit, codes = Limit(self.tolerance, _precisions_of(piece, placed)), _codes_in(piece)
        return [
            difference(name, actual[name], value, limit, is_code=name in codes)
            for name, value in expected.items()
        ]

    def with_rounding(self, piece: Piece, found: list[Difference]) -> list[Difference]:
        """Allow for the piece's inner roundings, by measuring what noise there does to it."""
        doubtful = (each for each in found if not each.agrees and each.relative_error < math.inf)
        if self.tolerance is not None or not any(doubtful) or not inner_roundings(piece):
            return found
        calm, codes = self.trusted.values(self.cutter.outputs_of(piece)), _codes_in(piece)
        rng, noise = np.random.default_rng(0), dict.fromkeys((each.value for each in found), 0.0)
        for _ in range(_DRAWS_OF_NOISE):  # In a small result, one draw may happen to do little.
            try:
                results = self.trusted.recompute(piece, rng)
            except epkit.Error:  # Noise may make an index invalid, and then excuses nothing.
                continue
            for name, shaken in results.items():
                moved = difference(name, shaken, calm[name], Limit(0), is_code=name in codes)
                noise[name] = max(noise.get(name, 0), moved.relative_error)
            found = [each.given_noise(noise[each.value]) for each in found]
            if all(each.agrees for each in found):
                break
        return found

    def smallest_wrong(self, piece: Piece) -> Fault | None:
        """The fewest of the nodes that are still wrong. `None` if all of them together are not."""
        piece = tuple(node for node in piece if not is_random(node))
        errors: dict[Piece, Difference] = {}

        def is_wrong(part: Piece) -> bool:
            with contextlib.suppress(epkit.Error, Died):  # That is not the fault being looked for.
                outcome = self.run([part])
                placed = Placed(outcome.nodes, outcome.served)
                if error := self.error_of(part, outcome.outputs, placed):
                    errors[part] = error
            return part in errors

        if not (piece and is_wrong(piece)):
            return None
        smallest = narrowed(piece, is_wrong)
        body = self._inside(smallest[0]) if len(smallest) == 1 else None
        if body and (fault := body.smallest_wrong(body.source.graph.nodes)):
            return fault
        error = errors[smallest]
        return Fault(smallest, error, self._is_ill_conditioned(smallest, error))

    def _is_ill_conditioned(self, piece: Piece, error: Difference) -> bool:
        """Whether the last bits of the inputs move the trusted result about as far as the error."""
        if inner_roundings(piece) or error.steps is not None:  # Those have had their allowance.
            return False
        try:
            shaken = self.trusted.with_inexact_inputs(piece)[error.value]
        except epkit.Error:
            return False
        calm = self.trusted.values(self.cutter.outputs_of(piece))[error.value]
        noise = difference(error.value, shaken, calm, Limit(0)).relative_error
        return error.relative_error / 2 <= noise < math.inf

    def _inside(self, node: Node) -> Judge | None:
        """A judge of the branch that an If takes, or of the first iteration of a Loop."""
        if node.op not in ("If", "Loop"):
            return None
        feeds = self.trusted.values(node.reads())
        given = [feeds[value.name] if value else None for value in node.inputs]
        if node.op == "If":
            body = node.attributes["then_branch" if np.all(given[0]) else "else_branch"]
        else:
            body = node.attributes["body"]
            first = np.array(0, np.int64), np.array(True), *given[2:]
            feeds |= {value.name: each for value, each in zip(body.inputs, first, strict=True)}
        source, cutter = dataclasses.replace(self.source, graph=body), Cutter(body)
        trusted = self.trusted.within(source, cutter, feeds)
        try:
            trusted.compute_all()
        except epkit.Error:  # A Loop may not be meant to run at all.
            return None
        return dataclasses.replace(self, source=source, cutter=cutter, trusted=trusted)

    def dies_on(self, *pieces: Piece) -> bool:
        try:
            with contextlib.suppress(epkit.Error):
                self.run(pieces)
        except Died:
            return True
        return False


def _precisions_of(piece: Piece, placed: Placed) -> set[str]:
    parts = [part for node in piece for part in placed.parts(node)]
    precisions: set[str] = {part.precision for part in parts if part.precision}
    # A rounding inside a body or a function cannot be shaken, so it counts as a precision.
    for node in piece:
        in_body = any(map(rounding.rounds, with_bodies([node])))
        in_function = any(rounding.writes_codes(part.op) for part in placed.parts(node))
        if (in_body or in_function) and not rounding.rounds(node):
            precisions.add("int8")
    return precisions | {dtype.numpy.name for dtype in _types_in(piece) & _HALVES}


def _types_in(nodes: Iterable[Node]) -> set[DataType]:
    values = (value for node in with_bodies(nodes) for value in (*node.reads(), *node.writes()))
    return {value.dtype for value in values if value.dtype and not value.is_constant}


def _codes_in(piece: Piece) -> set[str]:
    return {v.name for node in piece for v in node.writes() if rounding.is_code(node, v)}
