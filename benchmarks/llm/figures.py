"""What a scenario measured, beside its target."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.report import table


@dataclass(frozen=True)
class Target:
    """Limits on epkit's figure divided by that of `beside`, which is a name for the report."""

    beside: str
    lowest: float = 0.0
    highest: float = math.inf

    def __str__(self) -> str:
        if self.highest == math.inf:
            return f"at least {self.lowest:g}x {self.beside}"
        if not self.lowest:
            return f"at most {self.highest:g}x {self.beside}"
        if self.lowest == self.highest:
            return f"{self.lowest:g}x {self.beside}"
        return f"{self.lowest:g}x to {self.highest:g}x {self.beside}"


@dataclass(frozen=True)
class Figure:
    """A row of the report. It has no `ratio` unless all the runtimes that it needs were run."""

    title: str
    values: Mapping[str, float]
    decimals: int = 0
    ratio: float | None = None
    target: Target | None = None

    @property
    def met(self) -> bool | None:
        if self.ratio is None or self.target is None:
            return None
        return self.target.lowest <= self.ratio <= self.target.highest


def as_table(figures: Sequence[Figure], runtimes: Sequence[str]) -> str:
    headings = ["", *runtimes, "Ratio", "Target", "Result"]
    return table(headings, [_cells(figure, runtimes) for figure in figures])


def _cells(figure: Figure, runtimes: Sequence[str]) -> list[str]:
    values = map(figure.values.get, runtimes)
    return [
        figure.title,
        *("" if value is None else f"{value:,.{figure.decimals}f}" for value in values),
        "" if figure.ratio is None else f"{figure.ratio:.3f}x",
        str(figure.target or ""),
        {True: "met", False: "MISSED", None: ""}[figure.met],
    ]
