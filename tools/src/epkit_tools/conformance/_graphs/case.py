"""Generated graphs as cases of the kit."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from epkit.sdk import Precision
from epkit_tools._errors import UsageError
from epkit_tools.conformance._case import Case, Contents, Example
from epkit_tools.conformance._graphs.evaluation import permitted
from epkit_tools.conformance._graphs.expectation import Expectation
from epkit_tools.conformance._graphs.graph import EXAMPLES

DEFAULT_SEEDS = range(200)

_NAME = re.compile(r"graph_(0|[1-9][0-9]{0,18})")

# There may be very many cases, so none keeps its graph.
_expectation_of = functools.lru_cache(maxsize=1)(Expectation)


@dataclass(frozen=True, eq=False)
class GraphCase(Case):
    """Its bounds come from the graph itself, so `tolerance` plays no part."""

    seed: int = field(kw_only=True)

    def mismatch(
        self, example: Example, outputs: Sequence[Any], precisions: Iterable[Precision] = ()
    ) -> str | None:
        index = [each is example for each in self.examples].index(True)
        return _expectation_of(self.seed).mismatch(index, outputs, permitted(set(precisions)))


def graph_case(seed: int) -> GraphCase:
    if seed_of(f"graph_{seed}") != seed:
        raise UsageError(f"a seed is a whole number from 0 up, of at most 19 digits, not {seed!r}")
    return GraphCase(f"graph_{seed}", "graphs", "", functools.partial(_contents, seed), seed=seed)


def seed_of(name: str) -> int | None:
    """`None` unless it is a graph's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def _contents(seed: int) -> Contents:
    expectation = _expectation_of(seed)
    examples = [Example(expectation.feeds(n), expectation.outputs(n)) for n in range(EXAMPLES)]
    return Contents(expectation.model, examples)
