"""Running a model on one side, and noting who computed what."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import epkit

Providers: TypeAlias = Sequence[tuple[str, Mapping[str, str]]]
Values: TypeAlias = Mapping[str, Any]

_ORT_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Outcome:
    """One run.

    Attributes:
        served: The providers that computed something.
        nodes: As they were placed for this run's shapes.
        folded: The nodes that became constants once those shapes were known.
        options: Of each provider, by its short name.
    """

    outputs: Values
    served: tuple[str, ...]
    nodes: tuple[epkit.PlacedNode, ...]
    folded: frozenset[str]
    options: Mapping[str, Mapping[str, str]]

    def computers(self, parts: Iterable[epkit.PlacedNode]) -> set[Hashable]:
        """What computed the nodes. With other options a provider counts as another one, except
        where it only passes a node on to onnxruntime's CPU."""
        return {
            (part.provider, _ORT_CPU)
            if part.runs_on == _ORT_CPU
            else (part.provider, frozenset(self.options.get(part.provider, {}).items()))
            for part in parts
            if part.provider in self.served
        }


def observe(session: epkit.InferenceSession, feeds: Values) -> Outcome:
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, feeds), strict=True))
    run = session.last_run
    assert run is not None
    placements = (session.placement, *run.specializations)
    placed = [node for placement in placements for node in placement.nodes]
    provisional = {
        partition.name
        for placement in placements
        for partition in placement.partitions
        if partition.per_shape
    }
    nodes = tuple(node for node in placed if node.partition not in provisional)
    folded = frozenset(map(own_name, placed)) - set(map(own_name, nodes))
    options = {_short_name(name): values for name, values in session.get_provider_options().items()}
    return Outcome(outputs, run.providers, nodes, folded, options)


def run_piece(model: Path, providers: Providers, feeds: Values, *, optimize: bool) -> Outcome:
    """Run a part of the model. It is not cached, and its outcome shows any fallback."""
    options = epkit.SessionOptions(enable_compile_cache=False)
    if not optimize:
        options.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    with (
        warnings.catch_warnings(action="ignore", category=epkit.FallbackWarning),
        epkit.InferenceSession(model, options, providers, enable_fallback=False) as session,
    ):
        return observe(session, feeds)


@contextlib.contextmanager
def registered(name: str, plugin: object) -> Iterator[None]:
    epkit.register_provider(name, plugin)
    try:
        yield
    finally:
        epkit.unregister_provider(name)


def own_name(node: epkit.PlacedNode) -> str:
    """The model's own node, also for a part of a function or of a decomposition."""
    return node.origin or node.name


@functools.cache
def _short_name(provider: str) -> str:
    return epkit.provider_status(provider).name
