"""Graphs as cases of the kit."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from epkit.sdk import Precision
from epkit_tools._errors import UsageError
from epkit_tools.conformance._case import Case, Contents, Example, Suite
from epkit_tools.conformance._graphs.evaluation import permitted
from epkit_tools.conformance._graphs.expectation import Expectation
from epkit_tools.conformance._graphs.generator import Generated, generate
from epkit_tools.conformance._graphs.graph import EXAMPLES

DEFAULT_SEEDS = range(200)

_NAME = re.compile(r"graph_(0|[1-9][0-9]{0,18})")

# There may be very many cases, so none keeps its graph.
_expectation_of = functools.lru_cache(maxsize=1)(Expectation)


@dataclass(frozen=True, eq=False)
class GraphCase(Case):
    """Its bounds come from the graph itself, so `tolerance` plays no part."""

    generate: Callable[[], Generated] = field(kw_only=True, repr=False)

    @staticmethod
    def of(name: str, suite: Suite, generate: Callable[[], Generated]) -> GraphCase:
        load = functools.partial(_contents, name, generate)
        return GraphCase(name, suite, "", load, generate=generate)

    @property
    def expectation(self) -> Expectation:
        return _expectation_of(self.name, self.generate)

    def mismatch(
        self, example: Example, outputs: Sequence[Any], precisions: Iterable[Precision] = ()
    ) -> str | None:
        index = [each is example for each in self.examples].index(True)
        return self.expectation.mismatch(index, outputs, permitted(set(precisions)))


def graph_case(seed: int) -> GraphCase:
    if seed_of(f"graph_{seed}") != seed:
        raise UsageError(f"a seed is a whole number from 0 up, of at most 19 digits, not {seed!r}")
    return GraphCase.of(f"graph_{seed}", "graphs", functools.partial(generate, seed))


def seed_of(name: str) -> int | None:
    """`None` unless it is a graph's name."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def _contents(name: str, generate: Callable[[], Generated]) -> Contents:
    expectation = _expectation_of(name, generate)
    examples = [Example(expectation.feeds(n), expectation.outputs(n)) for n in range(EXAMPLES)]
    return Contents(expectation.model, examples)
