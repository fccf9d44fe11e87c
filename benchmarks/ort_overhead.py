"""What a whole model costs through the provider `ort`, beside onnxruntime alone.

Both sides take short turns in one process, and each pair of turns gives one ratio. Each side has
several sessions, because where its weights land in memory changes a session's speed.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

import epkit
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds
from benchmarks.report import machine, table

MAX_RATIO, MAX_SECONDS = 1.05, 10e-6
TURN_SECONDS = 0.02
SESSIONS = 3

RELU = """<ir_version: 10, opset_import: ["": 21]>
    g (float[1,16] x) => (float[1,16] y) { y = Relu(x) }"""


def open_both(model: str | bytes, threads: int) -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    theirs, ours = onnxruntime.SessionOptions(), epkit.SessionOptions()
    for options in (theirs, ours):
        options.intra_op_num_threads = threads
        # Otherwise the threads of the session that has just run would slow the next one.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return (
        onnxruntime.InferenceSession(model, theirs),
        epkit.InferenceSession(model, ours, ["ort"], strict=True),
    )


def time_run(session: Any, feeds: Feeds, runs: int) -> float:
    start = time.perf_counter()
    for _ in range(runs):
        session.run(None, feeds)
    return (time.perf_counter() - start) / runs


def compare(
    open_pair: Callable[[], tuple[Any, Any]], feeds: Feeds, turns: int
) -> tuple[float, float]:
    """The median seconds of a run on a pair's first session, and the median ratio of the second."""
    pairs = [open_pair() for _ in range(SESSIONS)]
    for alone, through in pairs:
        results = zip(alone.run(None, feeds), through.run(None, feeds), strict=True)
        for expected, result in results:
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4)
    runs = max(1, round(TURN_SECONDS / time_run(pairs[0][0], feeds, 3)))
    times, ratios = [], []
    for alone, through in itertools.islice(itertools.cycle(pairs), turns):
        order = random.sample([alone, through], 2)
        seconds = {session: time_run(session, feeds, runs) for session in order}
        times.append(seconds[alone])
        ratios.append(seconds[through] / seconds[alone])
    return statistics.median(times), statistics.median(ratios)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["relu", "mlp", "minilm", "resnet50"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=60)
    given = parser.parse_args(arguments)

    rows, missed = [], False
    for name in given.models:
        model: str | bytes
        if name == "relu":
            model = onnx.parser.parse_model(RELU).SerializeToString()
            title, feeds = "One Relu", {"x": np.ones((1, 16), np.float32)}
        else:
            entry = MODELS[name]
            model, title, feeds = str(entry.path), entry.title, entry.feeds(1)
        seconds, ratio = compare(
            functools.partial(open_both, model, given.threads), feeds, given.turns
        )
        extra = seconds * (ratio - 1)
        missed |= ratio > MAX_RATIO and extra > MAX_SECONDS
        rows.append([title, f"{seconds * 1e6:,.1f} µs", f"{ratio:.3f}", f"{extra * 1e6:+,.1f} µs"])
    print(f"{machine()}; {given.threads} thread(s); medians of {given.turns} pairs of turns.\n")
    print(table(["Model", "onnxruntime alone", "Ratio through `ort`", "Difference"], rows))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
