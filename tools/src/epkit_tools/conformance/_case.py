"""One model with its right answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from epkit.sdk import Precision
from epkit_tools.conformance._comparison import TOLERANCES, Tolerance, mismatch, widened

Suite: TypeAlias = Literal["node", "expanded", "shapes", "model", "fusion", "graphs", "contract"]
SUITES: tuple[Suite, ...] = get_args(Suite)


class Example(NamedTuple):
    """Feeds, and the outputs they must give, in the model's order."""

    feeds: Mapping[str, Any]
    outputs: Mapping[str, Any]


class Contents(NamedTuple):
    model: bytes
    examples: Sequence[Example]


@dataclass(frozen=True, eq=False)
class Case:
    """Something that a provider passes, declines or fails. Its data are loaded on first use.

    Attributes:
        operator: The operator under test, as `Node.op` spells it; empty if there is no single one.
        tolerance: For a provider that computes at the model's own precision.
    """

    name: str
    suite: Suite
    operator: str
    _load: Callable[[], Contents] = field(repr=False)
    tolerance: Tolerance = TOLERANCES["model"]

    @property
    def model(self) -> bytes:
        return self._contents.model

    @property
    def examples(self) -> Sequence[Example]:
        return self._contents.examples

    def mismatch(
        self, example: Example, outputs: Sequence[Any], precisions: Iterable[Precision] = ()
    ) -> str | None:
        """What is wrong with `outputs`, computed at `precisions`, or `None` if nothing is."""
        tolerance = widened(self.tolerance, precisions)
        if "Quantize" not in self.operator and not self.operator.startswith("QLinear"):
            tolerance = replace(tolerance, steps=0)
        for actual, (name, expected) in zip(outputs, example.outputs.items(), strict=True):
            if found := mismatch(actual, expected, tolerance):
                return f"output {name!r}: {found}"
        return None

    @cached_property
    def _contents(self) -> Contents:
        return self._load()
