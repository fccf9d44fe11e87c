"""Running one graph on a provider: optimised, unoptimised, and after saving and loading."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import epkit
import epkit.cache
from epkit_tools.conformance._examiner import Examiner, declined
from epkit_tools.conformance._graphs.case import GraphCase
from epkit_tools.conformance._graphs.evaluation import permitted
from epkit_tools.conformance._graphs.oracle import Answers, OnnxRuntime, Opinion, answers_of
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import Observations

_LEVELS = epkit.GraphOptimizationLevel


class _Run(NamedTuple):
    name: str
    answers: Answers
    seen: Observations
    alone: bool


def examine_graph(examiner: Examiner, case: GraphCase, oracle: OnnxRuntime | None) -> str:
    """Give the oracle's note if the provider passes the graph, else raise `NotPassed`.

    A generated graph empties the compile cache, so the process must have one of its own.
    """
    try:
        return _examine(examiner, case, oracle)
    except NotPassed as failure:
        detail = f"{failure.detail} ({case.expectation.summary})"
        raise NotPassed(failure.outcome, detail) from failure


def _examine(examiner: Examiner, case: GraphCase, oracle: OnnxRuntime | None) -> str:
    first = _run(examiner, case, "optimised", Observations())
    if not first.seen.calls:
        raise declined(first.seen, "there was nothing for it to run")
    runs = [first]
    can_load = examiner.spy.has("epkit_load")
    if case.suite == "graphs":
        runs.append(_run(examiner, case, "unoptimised", Observations(), _LEVELS.ORT_DISABLE_ALL))
        runs += _through_the_cache(examiner, case) if can_load else ()
    elif can_load and first.seen.serializable:
        runs.append(_run(examiner, case, "reloaded", Observations(reload=True)))
    if not all(each.alone for each in runs):
        raise declined(first.seen, "it ran a part, rightly")
    if oracle is None:
        return ""
    opinion = Opinion(oracle, case.expectation)
    for each in runs:
        if each.seen.precisions == {"model"} and (found := opinion.shortfall(each.answers)):
            raise NotPassed(Outcome.WRONG, f"{each.name}: {found}")
    return opinion.note


def _run(
    examiner: Examiner,
    case: GraphCase,
    name: str,
    seen: Observations,
    level: epkit.GraphOptimizationLevel = _LEVELS.ORT_ENABLE_ALL,
) -> _Run:
    expectation = case.expectation
    try:
        with examiner.open(expectation.model, seen, level, helped=True) as session:
            answers = answers_of(session, expectation)
            alone = examiner.served_alone(session)
            for example, outputs in enumerate(answers if seen.calls else ()):
                if found := expectation.mismatch(example, outputs, permitted(seen.precisions)):
                    raise NotPassed(Outcome.WRONG, found)
            examiner.check_buffers(session, case, seen)
    except NotPassed as failure:
        raise NotPassed(failure.outcome, f"{name}: {failure.detail}") from failure
    return _Run(name, answers, seen, alone)


def _through_the_cache(examiner: Examiner, case: GraphCase) -> Iterator[_Run]:
    epkit.cache.clear()
    stored = _run(examiner, case, "stored", Observations(cached=True))
    if _is_stored(examiner, stored):
        seen = Observations(cached=True, precisions=stored.seen.precisions)
        yield _run(examiner, case, "reloaded", seen)
        if seen.serializable or not seen.reloaded:
            raise NotPassed(Outcome.WRONG, "reloaded: it was compiled again, not loaded")


def _is_stored(examiner: Examiner, run: _Run) -> bool:
    """Whether the run was stored in the compile cache, or should have been.

    Core stores a whole plan if one provider ran all of it, and can serialize it for any shapes.
    """
    is_whole = run.alone and not examiner.description.static_shapes
    return bool(run.seen.saved or (is_whole and run.seen.serializable))
