"""What diagnostics cost: with nobody listening, and with kernel profiling.

Each turn is a forked child of one session, so all turns use the same weights in the same memory.
A turn is timed as a whole, up to the closing of its trace, which counts the work of other threads.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import epkit
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds
from epkit.diagnostics import processes

OFF, OFF_AGAIN, IDLE, PROFILING = "off", "off again", "nobody listening", "kernel profiling"
COMPARISONS = ((OFF_AGAIN, OFF, None), (IDLE, OFF, 0.01), (PROFILING, IDLE, 0.03))
"""A mode, its baseline, and the most that it may cost. The first shows the machine's noise."""

WARMUP_SECONDS = 0.25
"""A forked child copies each page that it first writes to. That is the cost of this benchmark's
fork, so the warm-up lasts until the trace's writer has had a turn too."""


def time_runs(session: epkit.InferenceSession, feeds: Feeds, runs: int) -> float:
    start = time.perf_counter()
    for _ in range(runs):
        session.run(None, feeds)
    return time.perf_counter() - start


def warm_up(session: epkit.InferenceSession, feeds: Feeds) -> int:
    """Gives the number of runs."""
    seconds, runs = 0.0, 0
    while seconds < WARMUP_SECONDS:
        seconds, runs = seconds + time_runs(session, feeds, 1), runs + 1
    return runs


def time_mode(session: epkit.InferenceSession, feeds: Feeds, runs: int, mode: str) -> float:
    if bool(processes()) != (mode in (IDLE, PROFILING)):
        raise RuntimeError(f"the attach channel is not as {mode!r} needs it")
    if mode != PROFILING:
        warm_up(session, feeds)
        return time_runs(session, feeds, runs)
    with tempfile.TemporaryDirectory() as folder:
        with session.profile(Path(folder) / "trace.json") as profile:
            warm_up_runs = warm_up(session, feeds)
            _ = profile.dropped  # Empties the queue, so that the warm-up's events are not timed.
            start = time.perf_counter()
            time_runs(session, feeds, runs)
        seconds = time.perf_counter() - start
        summary = profile.summary(skip_runs=warm_up_runs)
    if summary.runs != runs or summary.dropped or not summary.operators:
        raise RuntimeError("the profile is incomplete, so its cost means nothing")
    return seconds


def take_turn(session: epkit.InferenceSession, feeds: Feeds, runs: int, mode: str) -> float:
    def child(answer: Connection) -> None:
        answer.send(time_mode(session, feeds, runs, mode))

    # The child reads this as it is forked, and binds a socket or not.
    os.environ["EPKIT_DIAGNOSTICS"] = "1" if mode in (IDLE, PROFILING) else "0"
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    with receiver:
        seconds: float = receiver.recv()
    process.join()
    return seconds


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """About a 95% confidence interval for the median, from the order of the samples alone."""
    ordered = sorted(samples)
    outside = max(math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1, 0)
    return ordered[outside], ordered[-1 - outside]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minilm", choices=MODELS)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a turn")
    parser.add_argument("--threads", type=int, default=0)
    arguments = parser.parse_args()

    model, options = MODELS[arguments.model], epkit.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    feeds = model.feeds(1)
    times: dict[str, list[float]] = {mode: [] for mode in (OFF, OFF_AGAIN, IDLE, PROFILING)}
    order = random.Random(0)
    with tempfile.TemporaryDirectory() as sockets:
        os.environ.update(EPKIT_DIAGNOSTICS="0", EPKIT_DIAGNOSTICS_DIR=sockets)
        with epkit.InferenceSession(model.path, options, ["cpu"], strict=True) as session:
            warm_up(session, feeds)
            runs = math.ceil(arguments.seconds / time_runs(session, feeds, 1))
            for _ in range(arguments.rounds):
                for mode in order.sample(list(times), len(times)):
                    times[mode].append(take_turn(session, feeds, runs, mode))

    each = statistics.median(times[OFF]) / runs
    print(f"{model.title}: {each * 1e3:.3g} ms a run, {arguments.rounds} rounds of {runs} runs")
    within_limits = True
    for mode, baseline, limit in COMPARISONS:
        costs = [ours / base - 1 for ours, base in zip(times[mode], times[baseline], strict=True)]
        cost, (low, high) = statistics.median(costs), median_interval(costs)
        verdict = "noise" if limit is None else f"{'under' if cost < limit else 'OVER'} {limit:.0%}"
        if limit is not None and low < limit < high:
            verdict += ", but too noisy to be sure"
        within_limits &= limit is None or cost < limit
        compared = f"{mode} against {baseline}"
        print(f"{compared:42} {cost:+7.2%}  (95%: {low:+.2%} to {high:+.2%})  {verdict}")
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
