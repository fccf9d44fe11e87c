"""The trusted side's values for everything in the model."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from epkit.sdk import Node, Value
from epkit_tools import _terminal
from epkit_tools._verify import rounding
from epkit_tools._verify.pieces import Cutter, Piece, load_of
from epkit_tools._verify.sessions import Providers, Values, run_piece
from epkit_tools._verify.source import Source, inputs_of


class Trusted:
    """Computes the model a batch of nodes at a time, and keeps the values on disk."""

    def __init__(self, source: Source, cutter: Cutter, providers: Providers, feeds: Values) -> None:
        self._source = source
        self._cutter = cutter
        self._providers = providers
        self._feeds = feeds
        self._folder = Path(tempfile.mkdtemp(dir=source.folder))
        self._files: dict[Value, Path] = {}

    def compute_all(self) -> None:
        """Call this first. A second call has nothing left to do."""
        graph = self._source.graph
        with _terminal.progress("Computing the trusted values", len(graph.nodes)) as advance:
            for run in self._runs(graph.nodes):
                written = (v for node in run for v in node.writes() if v not in self._files)
                used = [v for v in written if graph.consumers(v) or graph.is_output(v)]
                results = self._compute(run, used, self.values(self._inputs_of(run)))
                for value in used:
                    self._files[value] = self._folder / str(len(self._files))
                    self._files[value].write_bytes(pickle.dumps(results[value.name]))
                advance(len(run))

    def values(self, wanted: Iterable[Value]) -> dict[str, Any]:
        return {value.name: self._value(value) for value in wanted}

    def recompute(self, piece: Piece, rng: np.random.Generator | None = None) -> Values:
        """The piece's outputs from its inputs. With `rng`, its inner roundings are shaken."""
        outputs = self._cutter.outputs_of(piece)
        shaken = inner_roundings(piece) if rng else set()
        runs = list(self._runs(piece, shaken))
        last_use = {value: index for index, run in enumerate(runs) for value in inputs_of(run)}
        last_use |= dict.fromkeys(outputs, len(runs))
        live: dict[Value, Any] = {}
        for index, run in enumerate(runs):
            given = {v.name: live[v] if v in live else self._value(v) for v in self._inputs_of(run)}
            written = (value for node in run for value in node.writes())
            wanted = [value for value in written if last_use.get(value, index) > index]
            node, source, result = run[0], run[0].input(0), run[0].output()
            shakes = node in shaken
            if rng and shakes and rounding.rounds_input(node) and source and source.name in given:
                given[source.name] = rounding.shaken_input(node, given[source.name], rng)
            results = self._compute(run, wanted, given)
            live |= {value: results[value.name] for value in wanted}
            if rng and shakes and rounding.writes_codes(node.op) and result and result in live:
                live[result] = rounding.shaken_codes(live[result], rng)
            live = {value: each for value, each in live.items() if last_use[value] > index}
        return {v.name: live[v] if v in live else self._value(v) for v in outputs}

    def with_inexact_inputs(self, piece: Piece) -> Values:
        """The piece's outputs, had the nodes before it rounded their floats otherwise."""
        rng, given = np.random.default_rng(0), self.values(self._inputs_of(piece))
        shaken = {name: rounding.shaken_floats(value, rng) for name, value in given.items()}
        return self._compute(piece, self._cutter.outputs_of(piece), shaken)

    def within(self, source: Source, cutter: Cutter, feeds: Values) -> Trusted:
        """The same side, for the body of a node."""
        return Trusted(source, cutter, self._providers, feeds)

    def _value(self, value: Value) -> Any:
        if value.is_constant:
            return value.constant
        if value in self._files:
            return pickle.loads(self._files[value].read_bytes())
        if producer := self._source.graph.producer(value):  # Weights are seldom needed, and large.
            return self._compute([producer], [value], {})[value.name]
        return self._feeds.get(value.name)

    def _compute(self, nodes: Sequence[Node], outputs: Sequence[Value], given: Values) -> Values:
        if not outputs:
            return {}
        with self._source.written(self._cutter.completed(nodes), outputs, given) as (path, feeds):
            return run_piece(path, self._providers, feeds, optimize=False).outputs

    def _inputs_of(self, run: Sequence[Node]) -> tuple[Value, ...]:
        return inputs_of(self._cutter.completed(run))

    def _runs(self, nodes: Iterable[Node], alone: Collection[Node] = ()) -> Iterator[list[Node]]:
        """Consecutive nodes, as many at a time as a batch holds."""
        run: list[Node] = []
        total = 0.0
        for node in nodes:
            if node in self._cutter.weights:
                continue
            load = 2.0 if node in alone else load_of(self._cutter.completed([node]))
            if run and total + load > 1:
                yield run
                run, total = [], 0
            run.append(node)
            total += load
        if run:
            yield run


def inner_roundings(piece: Piece) -> set[Node]:
    """The nodes whose rounding is followed by more arithmetic within the piece."""
    read = {value for node in piece for value in node.reads()}
    return {
        node
        for node in piece
        if rounding.rounds_input(node) or (rounding.writes_codes(node.op) and node.output() in read)
    }
