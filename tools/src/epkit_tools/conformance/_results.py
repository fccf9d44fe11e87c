"""The results of the cases."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from epkit_tools.conformance._case import SUITES, Case

Verdict: TypeAlias = Literal["passed", "declined", "known_failures", "failed"]
VERDICTS: tuple[Verdict, ...] = ("passed", "declined", "known_failures", "failed")


class Outcome(enum.StrEnum):
    """What a provider did with a case."""

    PASSED = "passed"
    """It executed all of the case, and was right."""
    DECLINED = "declined"
    """It did not claim all of the case, which is no fault."""
    COMPILE_FAILED = "compile_failed"
    """It claimed nodes and could not compile them."""
    WRONG = "wrong"
    """It gave a wrong answer, or broke a rule of the contract."""
    CRASHED = "crashed"
    """It raised an exception, killed its process or ran out of time."""


class NotPassed(Exception):
    """Ends a case with an outcome."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.detail = detail


@dataclass(frozen=True)
class Result:
    """One case's outcome.

    Attributes:
        detail: Why it did not pass. If it did: empty, or what an oracle got wrong.
        listed_as: The outcome that the list of known failures expects, for the `reason` it gives.
    """

    case: Case
    outcome: Outcome
    detail: str = ""
    listed_as: Outcome | None = None
    reason: str = ""

    @property
    def verdict(self) -> Verdict:
        """How the case counts. One that contradicts the list of known failures has failed."""
        if self.listed_as not in (None, self.outcome):
            return "failed"
        if self.outcome is Outcome.PASSED:
            return "passed"
        if self.outcome is Outcome.DECLINED:
            return "declined"
        return "known_failures" if self.listed_as else "failed"

    @property
    def explanation(self) -> str:
        if self.listed_as is None:
            return self.detail
        if self.listed_as is self.outcome:
            return self.reason
        return f"listed as {self.listed_as} among the known failures. {self.detail}".strip()


@dataclass(frozen=True)
class Report:
    """The results of one provider. Each case counts once."""

    provider: str
    device: str
    results: Sequence[Result]

    @property
    def counts(self) -> dict[Verdict, int]:
        return count(self.results)

    @property
    def counts_by_suite(self) -> dict[str, dict[Verdict, int]]:
        suites = {suite: [r for r in self.results if r.case.suite == suite] for suite in SUITES}
        return {suite: count(results) for suite, results in suites.items() if results}

    @property
    def operators(self) -> list[str]:
        """The distinct operators with a passed case, not counting `_expanded` cases."""
        passed = (result.case for result in self.results if result.verdict == "passed")
        return sorted({case.operator for case in passed if case.suite in ("node", "shapes")})

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.verdict == "failed"]

    def to_dict(self) -> dict[str, Any]:
        outcomes = Counter(result.outcome for result in self.results)
        return {
            "provider": self.provider,
            "device": self.device,
            **{str(verdict): number for verdict, number in self.counts.items()},
            "outcomes": {outcome.value: outcomes[outcome] for outcome in Outcome},
            "suites": self.counts_by_suite,
            "operators": self.operators,
            "cases": [
                {
                    "name": result.case.name,
                    "suite": result.case.suite,
                    "operator": result.case.operator,
                    "outcome": result.outcome.value,
                    "counts_as": result.verdict,
                    "detail": result.detail,
                    "reason": result.reason,
                }
                for result in self.results
            ],
        }


def count(results: Iterable[Result]) -> dict[Verdict, int]:
    verdicts = Counter(result.verdict for result in results)
    return {verdict: verdicts[verdict] for verdict in VERDICTS}
