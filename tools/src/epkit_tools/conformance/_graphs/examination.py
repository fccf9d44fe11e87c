"""Running one graph on a provider: optimised, unoptimised, and loaded from the compile cache."""

from __future__ import annotations

from typing import NamedTuple

import epkit
import epkit.cache
from epkit_tools.conformance._examiner import Examiner, declined
from epkit_tools.conformance._graphs.evaluation import permitted
from epkit_tools.conformance._graphs.expectation import Expectation
from epkit_tools.conformance._graphs.oracle import Answers, OnnxRuntime, Opinion, answers_of
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import Observations

_LEVELS = epkit.GraphOptimizationLevel


class _Run(NamedTuple):
    name: str
    answers: Answers
    seen: Observations
    alone: bool


def examine_graph(examiner: Examiner, seed: int, oracle: OnnxRuntime | None) -> str:
    """Give the oracle's note if the provider passes the graph, else raise `NotPassed`.

    This empties the compile cache, so the process must have one of its own.
    """
    epkit.cache.clear()
    expectation = Expectation(seed)
    try:
        return _examine(examiner, expectation, oracle)
    except NotPassed as failure:
        raise NotPassed(failure.outcome, f"{failure.detail} ({expectation.summary})") from failure


def _examine(examiner: Examiner, expectation: Expectation, oracle: OnnxRuntime | None) -> str:
    def run(
        name: str, seen: Observations, level: epkit.GraphOptimizationLevel = _LEVELS.ORT_ENABLE_ALL
    ) -> _Run:
        options = epkit.SessionOptions(
            graph_optimization_level=level, enable_compile_cache=seen.cached
        )
        try:
            with examiner.open(expectation.model, seen, options, helped=True) as session:
                answers = answers_of(session, expectation)
                alone = examiner.served_alone(session)
        except NotPassed as failure:
            raise NotPassed(failure.outcome, f"{name}: {failure.detail}") from failure
        for example, outputs in enumerate(answers if seen.calls else ()):
            if found := expectation.mismatch(example, outputs, permitted(seen.precisions)):
                raise NotPassed(Outcome.WRONG, f"{name}: {found}")
        return _Run(name, answers, seen, alone)

    first = run("optimised", Observations(cached=examiner.spy.has("epkit_load")))
    if not first.seen.calls:
        raise declined(first.seen, "there was nothing for it to run")
    runs = [first, run("unoptimised", Observations(), _LEVELS.ORT_DISABLE_ALL)]
    if _is_stored(examiner, first):
        runs.append(run("reloaded", Observations(cached=True, precisions=first.seen.precisions)))
        if runs[-1].seen.serializable or not runs[-1].seen.reloaded:
            raise NotPassed(Outcome.WRONG, "reloaded: it was compiled again, not loaded")
    if not all(each.alone for each in runs):
        raise declined(first.seen, "it ran a part, rightly")
    if oracle is None:
        return ""
    opinion = Opinion(oracle, expectation)
    for each in runs:
        if each.seen.precisions == {"model"} and (found := opinion.shortfall(each.answers)):
            raise NotPassed(Outcome.WRONG, f"{each.name}: {found}")
    return opinion.note


def _is_stored(examiner: Examiner, run: _Run) -> bool:
    """Whether the run was stored in the compile cache, or should have been.

    Core stores a whole plan if one provider ran all of it, and can serialize it for any shapes.
    """
    description = examiner.status.description
    is_whole = run.alone and description is not None and not description.static_shapes
    return run.seen.cached and bool(run.seen.saved or (is_whole and run.seen.serializable))
