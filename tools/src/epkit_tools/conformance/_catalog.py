"""All the cases, and choosing among them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from epkit_tools._errors import UsageError
from epkit_tools.conformance._case import SUITES, Case, Contents
from epkit_tools.conformance._fusions import fusion_cases
from epkit_tools.conformance._generated_cases import generated_cases
from epkit_tools.conformance._graphs.case import DEFAULT_SEEDS, graph_case
from epkit_tools.conformance._node_cases import node_cases
from epkit_tools.conformance._rules import RULES


@functools.cache
def _rule_cases() -> tuple[Case, ...]:
    return tuple(Case(name, "contract", "", lambda: Contents(b"", ())) for name in RULES)


def cases(
    *,
    suites: Collection[str] = (),
    operators: Collection[str] = (),
    names: Collection[str] = (),
    seeds: Iterable[int] | None = None,
) -> list[Case]:
    """The cases that fit every filter given.

    An operator may be written without its domain. A name is a part of a case's name, or a pattern
    with `*` and `?` for the whole of it.

    The suite `graphs` is left out unless `suites` names it, or `seeds` says which graphs to make.
    Giving `seeds` adds it to `suites`.
    """
    if unknown := set(suites) - set(SUITES):
        raise UsageError(f"there is no suite {min(unknown)!r}; there are {', '.join(SUITES)}")
    if seeds is None:
        seeds = DEFAULT_SEEDS if "graphs" in suites else ()
    else:
        suites = {*suites, "graphs"}
    graphs = [*fusion_cases(), *map(graph_case, seeds)]
    found = [*node_cases(), *generated_cases(), *graphs, *_rule_cases()]
    for operator in operators:
        if not any(_is_of(case, operator) for case in found):
            raise UsageError(f"there is no case for the operator {operator!r}")
    return [
        case
        for case in found
        if (not suites or case.suite in suites)
        and (not operators or any(_is_of(case, operator) for operator in operators))
        and (not names or any(name in case.name or fnmatchcase(case.name, name) for name in names))
    ]


def _is_of(case: Case, operator: str) -> bool:
    return f".{case.operator}".lower().endswith(f".{operator}".lower())
