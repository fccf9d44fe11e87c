"""What `epkit verify` found, for people and as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from epkit_tools import _terminal
from epkit_tools._terminal import Styled, first_few, say
from epkit_tools._verify.differences import Difference

_MOST_LISTED = 10


@dataclass(frozen=True)
class Place:
    """Some nodes of the model, named after the one that tells most about them."""

    node: str
    op: str
    provider: str
    partition: str | None
    nodes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.node} ({self.op}) on {self.provider}"


@dataclass(frozen=True)
class Divergence:
    """A piece that is wrong.

    Attributes:
        when_fused: The error takes all of the nodes, and nothing else explains it.
        ill_conditioned: The nodes magnify the last bits of their inputs into such an error.
    """

    place: Place
    difference: Difference
    when_fused: bool = False
    ill_conditioned: bool = False


@dataclass(frozen=True)
class Crash:
    """A crash or a hang. `place` has the fewest nodes with which it happened again."""

    stage: str
    cause: str
    place: Place | None = None


@dataclass
class Report:
    """The findings on one provider, `tested`, and on those that came after it.

    Attributes:
        outputs_not_compared: By the output's name, why its agreeing or differing means nothing.
        compared: By provider, the nodes that were judged on the trusted side's inputs.
        not_compared: The other nodes, by the reason.
        verified: Whether anything that `tested` computed was compared at all.
    """

    tested: str | None
    providers: Sequence[str] = ()
    trusted: Sequence[str] = ()
    outputs: list[Difference] = field(default_factory=list)
    outputs_not_compared: dict[str, str] = field(default_factory=dict)
    compared: dict[str, list[str]] = field(default_factory=dict)
    not_compared: dict[str, list[str]] = field(default_factory=dict)
    divergences: list[Divergence] = field(default_factory=list)
    crash: Crash | None = None
    verified: bool = False

    @property
    def wrong_outputs(self) -> list[Difference]:
        return [output for output in self.outputs if self._agreement(output) is False]

    @property
    def verdict(self) -> str:
        if self.crash:
            return "crashed"
        if self.divergences or self.wrong_outputs:
            return "diverges"
        return "agrees" if self.verified else "not verified"

    def to_json(self) -> dict[str, Any]:
        divergences = [
            dataclasses.asdict(each.place)
            | dataclasses.asdict(each.difference)
            | {"when_fused": each.when_fused, "ill_conditioned": each.ill_conditioned}
            for each in self.divergences
        ]
        return {
            "agrees": self.verdict == "agrees",
            "verdict": self.verdict,
            "providers": self.providers,
            "trusted": self.trusted,
            "outputs": [
                dataclasses.asdict(output)
                | {"agrees": self._agreement(output)}
                | {"not_compared": self.outputs_not_compared.get(output.value)}
                for output in self.outputs
            ],
            "compared": {provider: len(nodes) for provider, nodes in self.compared.items()},
            "not_compared": [
                {"reason": reason, "nodes": nodes} for reason, nodes in self.not_compared.items()
            ],
            "first_divergence": next(iter(divergences), None),
            "divergences": divergences,
            "crash": self.crash and dataclasses.asdict(self.crash),
        }

    def show(self) -> None:
        if self.outputs:
            say(", ".join(self.providers), " against ", ", ".join(self.trusted))
            say()
            columns = ["output", ">relative error", ">largest error", ">tolerance", "verdict"]
            rows = ([*_figures(each), self._verdict_on(each)] for each in self.outputs)
            _terminal.table(columns, rows)
            say()
            self._show_coverage()
            say()
        if self.divergences:
            _show_divergences(*self.divergences)
            say()
        self._show_verdict()

    def _agreement(self, output: Difference) -> bool | None:
        return None if output.value in self.outputs_not_compared else output.agrees

    def _verdict_on(self, output: Difference) -> Styled:
        if reason := self.outputs_not_compared.get(output.value):
            return f"not compared: {reason}", "yellow"
        if not output.agrees:
            return output.note or f"diverges{_in_steps(output, ' by ')}", "red"
        if output.relative_error > output.tolerance:
            return f"within rounding{_in_steps(output, ': ')}", "green"
        return "agrees", "green"

    def _show_coverage(self) -> None:
        counts = [f"{len(nodes):,} on {provider}" for provider, nodes in self.compared.items()]
        say("Nodes compared on the trusted side's inputs: ", ", ".join(counts) or "none")
        if self.not_compared:
            _terminal.table(
                ["not compared", ">count", "nodes"],
                ([why, f"{len(n):,}", first_few(n)] for why, n in self.not_compared.items()),
            )

    def _show_verdict(self) -> None:
        name = self.tested or "The provider"
        if crash := self.crash:
            say((f"{name} crashed or hung while {crash.stage}: ", "bold red"), crash.cause)
            if place := crash.place:
                partition = f", in partition {place.partition}" if place.partition else ""
                say("It does so on: ", (str(place), "bold"), partition)
                if len(place.nodes) > 1:
                    say(f"  together with its group: {first_few(place.nodes, _MOST_LISTED)}")
            else:
                say("No node could be singled out.")
        elif self.verdict == "diverges":
            alone = "" if self.divergences else " No part of the model shows that on its own."
            say(("The two sides diverge.", "bold red"), alone)
        elif self.verified:
            say((f"{name} agrees.", "bold green"))
        else:
            say((f"Nothing that {name} computed was compared, so it is not verified.", "bold red"))


def _show_divergences(first: Divergence, *others: Divergence) -> None:
    place, found = first.place, first.difference
    size = (
        f"relative error {found.relative_error:.2g} (tolerance {found.tolerance:.2g}), "
        f"largest {found.largest_error:.2g}{_in_steps(found, ', ')}"
    )
    say("First node that diverges: ", (str(place), "bold"))
    say(f"  value {found.value}: ", "; ".join(filter(None, (size, found.note))))
    if len(place.nodes) > 1:
        say(f"  in the group of {len(place.nodes):,} nodes: {first_few(place.nodes, _MOST_LISTED)}")
    if first.when_fused:
        say("  The error goes away when that group is split: suspect a fusion.")
    if first.ill_conditioned:
        say("  The trusted result moves as far when the inputs change in their last bits:")
        say("  the model magnifies rounding errors here, and the provider may well be right.")
    if others:
        say()
        _terminal.table(
            ["also diverges", ">nodes", ">relative error", ">largest error", ">tolerance"],
            (
                [str(each.place), str(len(each.place.nodes)), *_figures(each.difference)[1:]]
                for each in others[:_MOST_LISTED]
            ),
        )
        if len(others) > _MOST_LISTED:
            say(f"and {len(others) - _MOST_LISTED:,} more, which --json lists")


def _figures(found: Difference) -> list[str]:
    numbers = found.relative_error, found.largest_error, found.tolerance
    return [found.value, *(f"{number:.2g}" for number in numbers)]


def _in_steps(found: Difference, prefix: str) -> str:
    if found.steps is None:
        return ""
    return f"{prefix}{found.steps:.3g} {'step' if found.steps == 1 else 'steps'}"
