"""Timing plans against each other, and each partition against the providers after its own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from epkit._events import SessionDiagnostics
from epkit._planning.grouping import boundary
from epkit._planning.placement import Move, PartitionTiming, Placement
from epkit._planning.plan import Plan
from epkit._runtime.execution import Run, next_run_id
from epkit._runtime.memory import Resident
from epkit._runtime.statistics import Statistics
from epkit.errors import Cancelled, UnsupportedModel
from epkit.sdk import Graph, RunContext, Value
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from epkit._planning.planner import Planner

_MIN_ROUNDS = 5
_SECONDS_FOR_A_PARTITION = 0.02


class Stopwatch:
    """Runs plans where no profile and no statistics see it.

    Args:
        should_stop: Asked before each run, which then raises `Cancelled`.
    """

    def __init__(self, diagnostics: SessionDiagnostics, should_stop: Callable[[], bool]) -> None:
        self._diagnostics = diagnostics
        self._should_stop = should_stop

    def run(self, plan: Plan, inputs: Sequence[Any]) -> list[Any]:
        """From the host to the host, so that all copies and all queued work count."""
        if self._should_stop():
            raise Cancelled("measuring was stopped")
        run = Run(RunContext(next_run_id()), self._diagnostics, Statistics(), {})
        # A `Resident` would remember its copy on a device from one run to the next.
        fresh = [_without_copies(value) for value in inputs]
        return [run.to_host(output, "") for output in run.execute(plan, fresh)]

    def race(self, plans: Sequence[Plan], inputs: Sequence[Any], seconds: float) -> list[float]:
        """Each plan's best time, from runs in turn. Other work can only make a run slower."""
        for plan in plans:  # The first run may compile for the shapes.
            self.run(plan, inputs)
        best = [math.inf] * len(plans)
        rounds, deadline = 0, perf_counter() + seconds
        while rounds < _MIN_ROUNDS or perf_counter() < deadline:
            for index, plan in enumerate(plans):
                start = perf_counter()
                self.run(plan, inputs)
                best[index] = min(best[index], perf_counter() - start)
            rounds += 1
        return best


def _without_copies(value: Any) -> Any:
    return (value.origin or value.host) if isinstance(value, Resident) else value


class _Piece(NamedTuple):
    """A partition in terms of the model's own nodes, or a provider's share of some control flow.

    Attributes:
        nodes: Those that the provider computes.
        graph: Can run alone. For control flow, it is the whole of that node.
    """

    partitions: tuple[str, ...]
    provider: str
    nodes: tuple[str, ...]
    graph: Graph


def time_partitions(
    planner: Planner,
    graph: Graph,
    placement: Placement,
    inputs: Sequence[Any],
    stopwatch: Stopwatch,
    providers: Collection[str],
) -> list[PartitionTiming]:
    """Time each partition of `providers` alone, on the values that reach it from `inputs`."""
    pieces = [piece for piece in _pieces(graph, placement) if piece.provider in providers]
    if not pieces:
        return []
    planner = dataclasses.replace(planner, strict=False)
    needed = tuple(dict.fromkeys(value for piece in pieces for value in piece.graph.inputs))
    with closing(_plan(planner, dataclasses.replace(graph, outputs=needed))) as plan:
        values = dict(zip(needed, stopwatch.run(plan, inputs), strict=True))
    return [_time_piece(planner, piece, values, stopwatch) for piece in pieces]


def _time_piece(
    planner: Planner, piece: _Piece, values: dict[Value, Any], stopwatch: Stopwatch
) -> PartitionTiming:
    names = planner.providers.names
    earlier = planner.excluded.union(names[: names.index(piece.provider)])
    here = dataclasses.replace(planner, excluded=earlier)
    moved = Move(piece.provider, piece.nodes, "")
    elsewhere = dataclasses.replace(here, moves=(*planner.moves, moved))
    with ExitStack() as cleanup:
        plans = [cleanup.enter_context(closing(_plan(here, piece.graph)))]
        rivals: tuple[str, ...] = ()
        try:
            rival = cleanup.enter_context(closing(_plan(elsewhere, piece.graph)))
        except UnsupportedModel:
            reraise_interruption()
        else:
            if piece.provider not in rival.placement.counts:  # Else its nodes are pinned.
                plans.append(rival)
                rivals = tuple(rival.placement.counts)
        inputs = [values[value] for value in piece.graph.inputs]
        seconds, *rival_seconds = stopwatch.race(plans, inputs, _SECONDS_FOR_A_PARTITION)
    return PartitionTiming(
        partitions=piece.partitions,
        provider=piece.provider,
        nodes=piece.nodes,
        seconds=seconds,
        rivals=rivals,
        rival_seconds=rival_seconds[0] if rivals else None,
    )


def _plan(planner: Planner, graph: Graph) -> Plan:
    with planner.providers.lock:
        return planner.plan(graph)


def _pieces(graph: Graph, placement: Placement) -> Iterator[_Piece]:
    placed = {node.name: node for node in placement.nodes}

    def own_name(name: str) -> str:
        return placed[name].origin or name

    def outermost(name: str) -> str:
        parent = placed[name].parent
        return name if parent is None else outermost(parent)

    groups: dict[tuple[str, str], list[str]] = {}
    for partition in placement.partitions:
        place = partition.name if partition.parent is None else outermost(partition.parent)
        groups.setdefault((partition.provider, place), []).extend(partition.nodes)
    for (provider, _), names in groups.items():
        partitions = dict.fromkeys(str(placed[name].partition) for name in names)
        # Arithmetic on shapes follows the nodes that need it.
        nodes = dict.fromkeys(own_name(name) for name in names if not placed[name].on_host)
        part = _part_of(graph, {own_name(outermost(name)) for name in names})
        if nodes:
            yield _Piece(tuple(partitions), provider, tuple(nodes), part)


def _part_of(graph: Graph, names: set[str]) -> Graph:
    nodes = tuple(node for node in graph.nodes if (node.origin or node.name) in names)
    return Graph(graph.name, *boundary(graph, nodes), nodes, graph.opsets)
