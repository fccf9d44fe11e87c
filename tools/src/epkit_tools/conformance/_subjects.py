"""Choosing the cases on which a rule of the contract is tried."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator

from epkit_tools.conformance._case import Case
from epkit_tools.conformance._catalog import cases
from epkit_tools.conformance._fusions import TYPICAL
from epkit_tools.conformance._rules import RULES, SUBJECTS


def subjects_for(name: str, passes: Callable[[Case], bool]) -> list[str]:
    """For a rule, cases that the provider passes and that have several feeds.

    Any other case is only a last resort.
    """
    if name not in RULES:
        return []
    candidates = cases(suites=("shapes", "model", "fusion", "node"))
    dynamic = [case for case in candidates if case.name.endswith("_dynamic")]
    models = [case for case in dynamic if case.suite == "model"]
    operators = _one_of_each_operator((case for case in dynamic if case.operator), passes)
    fusions = filter(passes, (case for case in candidates if case.name in TYPICAL))
    if RULES[name].takes_every_operator:
        subjects = [*operators, *fusions, *filter(passes, models)]
    else:
        one_model = itertools.islice(filter(passes, models), 1)
        subjects = list(itertools.islice(itertools.chain(one_model, operators, fusions), SUBJECTS))
    candidates.sort(key=lambda case: case.suite == "node")
    return [case.name for case in subjects or itertools.islice(filter(passes, candidates), 1)]


def _one_of_each_operator(
    candidates: Iterable[Case], passes: Callable[[Case], bool]
) -> Iterator[Case]:
    operators = set()
    for case in candidates:
        if case.operator not in operators and passes(case):
            operators.add(case.operator)
            yield case
