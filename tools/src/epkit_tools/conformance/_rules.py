"""The rules of the contract that take more than a plain run to check.

Each is tried on subjects: cases that the provider has passed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import onnx

from epkit import InferenceSession, sdk
from epkit_platform import count_descriptors, thread_ids
from epkit_tools.conformance._case import Case, Contents, Example
from epkit_tools.conformance._examiner import Examiner
from epkit_tools.conformance._interleaving import Interleaver, Run
from epkit_tools.conformance._results import NotPassed, Outcome
from epkit_tools.conformance._spy import Observations, describe

SUBJECTS = 5

_THREADS = 4
_RUNS_PER_THREAD = 12
_SESSIONS_FOR_LEAKS = 12


def _unknown_domain(examiner: Examiner, subject: Case) -> None:
    """A familiar name in an unknown domain is another operator, which the provider cannot know."""
    model = onnx.ModelProto.FromString(subject.model)
    model.opset_import.add(domain="epkit.unknown", version=model.opset_import[0].version)
    for node in model.graph.node:
        if node.op_type != "Constant":
            node.domain = "epkit.unknown"
    contents = Contents(model.SerializeToString(), subject.examples)
    seen = Observations()
    with contextlib.suppress(NotPassed):
        examiner.examine(Case(subject.name, "node", "", lambda: contents), seen)
    for verb, nodes in (("claimed", seen.claimed), ("decomposed", seen.decomposed)):
        if unknown := [node.op for node in nodes if node.domain == "epkit.unknown"]:
            raise NotPassed(Outcome.WRONG, f"it {verb} {unknown[0]}, which it cannot know")
    if seen.faults:
        raise seen.faults[0]


def _concurrent_runs(examiner: Examiner, subjects: Sequence[Case]) -> None:
    """Runs on several threads are right. Python code is made to interleave, and all is raced."""
    interleaved = functools.partial(_interleaved_runs, Interleaver())
    _on_each(interleaved, examiner, subjects)
    _on_each(_racing_runs, examiner, subjects[:SUBJECTS] if examiner.device.emulated else subjects)


def _interleaved_runs(interleaver: Interleaver, examiner: Examiner, subject: Case) -> None:
    """This takes many runs, so it uses a case's last example, which is a small one."""
    *earlier, last = subject.examples
    alike = [each for each in earlier if _shapes_in(each) == _shapes_in(last)]
    unlike = [each for each in earlier if _shapes_in(each) != _shapes_in(last)]
    with _sessions_for_threads(examiner, subject, 2) as (one, other):

        def prepared(session: InferenceSession, example: Example) -> Run:
            run = functools.partial(examiner.check, session, subject, example)
            run()  # Compiling is done under core's lock, so it must not be paused.
            return run

        paused, intruder = prepared(one, last), prepared(other, alike[0] if alike else last)
        interleaver.interrupt(paused, intruder, "same sizes")
        interleaver.in_step(paused, intruder)
        if unlike:
            smallest = min(unlike, key=lambda each: sum(map(math.prod, _shapes_in(each))))
            interleaver.interrupt(paused, prepared(other, smallest), "other sizes")


def _shapes_in(example: Example) -> list[tuple[int, ...]]:
    return [getattr(feed, "shape", ()) for feed in example.feeds.values()]


def _racing_runs(examiner: Examiner, subject: Case) -> None:
    together = threading.Barrier(_THREADS)

    def run(first: int, session: InferenceSession) -> None:
        together.wait()
        for example in _in_turn(subject, first, _RUNS_PER_THREAD):
            examiner.check(session, subject, example)

    interval = sys.getswitchinterval()
    with _sessions_for_threads(examiner, subject, _THREADS) as sessions:
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(run, range(_THREADS), sessions))
        finally:
            sys.setswitchinterval(interval)


@contextlib.contextmanager
def _sessions_for_threads(
    examiner: Examiner, subject: Case, threads: int
) -> Iterator[list[InferenceSession]]:
    """A session for each thread, in which their calls can overlap.

    Core locks each executable of a provider that is not `concurrent`, so that takes two sessions.
    """
    seen = Observations(checked=False)
    with contextlib.ExitStack() as stack:
        count = 1 if examiner.description.concurrent else 2
        sessions = [stack.enter_context(examiner.session(subject, seen)) for _ in range(count)]
        yield list(itertools.islice(itertools.cycle(sessions), threads))


def _save_and_load(examiner: Examiner, subject: Case) -> None:
    seen = Observations(reload=True)
    examiner.examine(subject, seen)
    if not seen.reloaded:
        raise NotPassed(Outcome.DECLINED, "its executables have no serialize()")


def _live_log(examiner: Examiner, subject: Case) -> None:
    if not examiner.spy.has("epkit_log"):
        raise NotPassed(Outcome.DECLINED, "it has no epkit_log")
    levels = (logging.DEBUG, logging.CRITICAL, logging.INFO, 1, logging.ERROR, logging.WARNING)
    with (
        examiner.session(subject, Observations()) as session,
        _switching(levels, lambda level: examiner.spy.call("epkit_log", level=level)),
    ):
        for example in _in_turn(subject, 0, _RUNS_PER_THREAD):
            examiner.check(session, subject, example)


def _live_profile(examiner: Examiner, subject: Case) -> None:
    """Levels change between and during runs. Spans are on the host's clock, and name real nodes."""
    levels = (sdk.ProfileLevel.KERNELS, sdk.ProfileLevel.RUNS, sdk.ProfileLevel.OFF)
    levels_of_runs = itertools.cycle(levels)
    spans: list[sdk.Span] = []

    def profiled(executable: Any, partition: sdk.Partition, inputs: Any, context: Any) -> Any:
        own = sdk.RunContext(context.run_id, next(levels_of_runs))
        start = time.perf_counter_ns()
        outputs = executable(inputs, own)
        for span in own.spans:
            if fault := _span_fault(span, partition, start, time.perf_counter_ns()):
                seen.fault(Outcome.WRONG, f"the span {span.name!r} {fault}")
        spans.extend(own.spans)
        return outputs

    def switch(level: int) -> None:
        examiner.spy.call("epkit_profile", level=level, state=seen.state)

    seen = Observations(around_call=profiled)
    with examiner.session(subject, seen) as session:
        switch(sdk.ProfileLevel.KERNELS)
        examiner.check(session, subject, subject.examples[0])
        with _switching(levels, switch):
            for example in _in_turn(subject, 0, _RUNS_PER_THREAD):
                examiner.check(session, subject, example)
    if not spans and not examiner.spy.has("epkit_profile"):
        raise NotPassed(Outcome.DECLINED, "it has no epkit_profile and records no spans")


def _close(examiner: Examiner, subject: Case) -> None:
    """Closed sessions leave no threads or descriptors behind."""
    examiner.examine(subject)  # The first session may start threads that the process keeps.
    before = _resources()
    for _ in range(_SESSIONS_FOR_LEAKS):
        examiner.examine(subject)
    for kind, count in _resources().items():
        if (leaked := count - before[kind]) >= _SESSIONS_FOR_LEAKS // 2:
            detail = f"{_SESSIONS_FOR_LEAKS} closed sessions left {leaked} {kind} behind"
            raise NotPassed(Outcome.WRONG, detail)


def _on_each(
    check: Callable[[Examiner, Case], None], examiner: Examiner, subjects: Sequence[Case]
) -> None:
    """Pass if `check` does for all subjects to which it applies, and there is one."""
    declined = []
    for subject in subjects:
        try:
            check(examiner, subject)
        except NotPassed as failure:
            if failure.outcome is not Outcome.DECLINED:
                raise NotPassed(failure.outcome, f"{subject.name}: {failure.detail}") from None
            declined.append(failure)
    if len(declined) == len(subjects):
        raise (
            declined[0] if declined else NotPassed(Outcome.DECLINED, "no case passed to try it on")
        )


class Rule(NamedTuple):
    """Unless it `takes_every_operator`, it is tried on at most `SUBJECTS` cases."""

    check: Callable[[Examiner, Sequence[Case]], None]
    takes_every_operator: bool = False


RULES = {
    "contract_unknown_domain": Rule(functools.partial(_on_each, _unknown_domain)),
    "contract_concurrent_runs": Rule(_concurrent_runs, takes_every_operator=True),
    "contract_save_and_load": Rule(functools.partial(_on_each, _save_and_load)),
    "contract_live_log": Rule(functools.partial(_on_each, _live_log)),
    "contract_live_profile": Rule(functools.partial(_on_each, _live_profile)),
    "contract_close": Rule(functools.partial(_on_each, _close)),
}


def check_rule(name: str, examiner: Examiner, subjects: Sequence[Case]) -> None:
    RULES[name].check(examiner, subjects)


def _in_turn(subject: Case, first: int, count: int) -> Iterator[Example]:
    return itertools.islice(itertools.cycle(subject.examples), first, first + count)


@contextlib.contextmanager
def _switching(levels: Sequence[int], switch: Callable[[int], object]) -> Iterator[None]:
    """Go through `levels` again and again on another thread, ending with the last."""
    done = threading.Event()

    def cycle() -> None:
        while True:
            for level in levels:
                switch(level)
            if done.wait(0.0005):
                return

    with ThreadPoolExecutor(1) as pool:
        switcher = pool.submit(cycle)
        try:
            yield
        finally:
            done.set()
        if error := switcher.exception():
            raise NotPassed(Outcome.CRASHED, f"changing the level raised {describe(error)}")


def _span_fault(span: sdk.Span, partition: sdk.Graph, start: int, end: int) -> str | None:
    # A device's clock is mapped onto the host's only roughly, and its work may outlast the call.
    slack = 1_000_000_000
    if span.duration_ns < 0 or not start - slack <= span.start_ns <= end + slack:
        return "is not on the clock of time.perf_counter_ns()"
    if strangers := set(span.nodes) - set(_node_names(partition)):
        return f"names {min(strangers)!r}, which is no node of the partition"
    return None


def _node_names(graph: sdk.Graph) -> Iterator[str]:
    for node in graph.nodes:
        yield from (node.name, node.origin or node.name)
        for body in node.bodies():
            yield from _node_names(body)


def _resources() -> dict[str, int]:
    gc.collect()
    return {"threads": len(thread_ids()), "file descriptors": count_descriptors()}
