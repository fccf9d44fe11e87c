"""A provider's checked list of the cases it is known not to pass."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from epkit_tools._errors import UsageError
from epkit_tools.conformance._fusions import PREFIX
from epkit_tools.conformance._graphs.case import seed_of
from epkit_tools.conformance._results import Outcome, Result

FILE_NAME = "known_failures.toml"
FORMAT_VERSION = 1

_OUTCOMES = [outcome.value for outcome in Outcome if outcome is not Outcome.PASSED]


@dataclass(frozen=True)
class _Entry:
    patterns: Sequence[str]
    outcome: Outcome
    reason: str


class KnownFailures:
    """Each entry expects one outcome of some cases. It is an error if the outcome changes.

    Generated graphs are not among `case_names`, since any seed makes one. An entry must give a
    graph's full name. A pattern matches cases of the suite `fusion` only if it starts as their
    names do, so that a list keeps its meaning although it was written without that suite in mind.
    """

    def __init__(self, path: Path | None, case_names: Sequence[str]) -> None:
        self._entries: dict[str, _Entry] = {}
        for entry in _read(path) if path else ():
            for pattern in entry.patterns:
                candidates = case_names if seed_of(pattern) is None else [pattern]
                matches = [name for name in candidates if _matches(name, pattern)]
                if not matches:
                    raise UsageError(f"{path}: no case matches {pattern!r}")
                for name in matches:
                    if self._entries.setdefault(name, entry) is not entry:
                        raise UsageError(f"{path}: two entries list {name}")

    def judge(self, result: Result) -> Result:
        """`result`, marked with the outcome and the reason that the list has for it."""
        entry = self._entries.get(result.case.name)
        if entry is None:
            return result
        return Result(result.case, result.outcome, result.detail, entry.outcome, entry.reason)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and name.startswith(PREFIX) == pattern.startswith(PREFIX)


def _read(path: Path) -> list[_Entry]:
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    tables = document.pop("failure", [])
    if document != {"version": FORMAT_VERSION} or not isinstance(tables, list):
        raise UsageError(f"{path}: expected `version = {FORMAT_VERSION}`, then [[failure]] tables")
    return [_entry(table, f"{path}, entry {number}") for number, table in enumerate(tables, 1)]


def _entry(table: Any, where: str) -> _Entry:
    match table:
        case {"cases": [*patterns], "outcome": str(outcome), "reason": str(reason), **rest} if (
            not rest and reason.strip() and all(isinstance(pattern, str) for pattern in patterns)
        ):
            if outcome not in _OUTCOMES:
                raise UsageError(f"{where}: the outcome is one of {_OUTCOMES}, not {outcome!r}")
            return _Entry(patterns, Outcome(outcome), " ".join(reason.split()))
    raise UsageError(f"{where}: expected `cases` (a list of names), `outcome` and `reason`")
