"""What a never-seen input shape costs beside a repeated one. Fails if that is over 10%."""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import epkit
from benchmarks import feeds, report
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds

LIMIT = 0.10
_REPEATS = 3

_VARIED: dict[str, tuple[Callable[[int], Feeds], range]] = {
    "minilm": (lambda size: feeds.sentences(1, size), range(8, 256, 4)),
    "minilm-int8": (lambda size: feeds.sentences(1, size), range(8, 256, 4)),
    "distilgpt2": (lambda size: feeds.next_tokens(1, cached=size), range(64, 192, 2)),
    "piper": (lambda size: feeds.piper_phonemes(1, size), range(20, 100, 2)),
    "rapidocr-rec": (lambda size: feeds.images(1, "x", (48, size)), range(160, 800, 16)),
    "forest": (lambda size: feeds.rows(1, size), range(500, 1500, 10)),
}
"""The feeds of each model at a size of its free dimension, and the sizes to try."""


def extra_cost(name: str, sizes: Sequence[int]) -> float:
    """The time of all first runs over that of as many repeated ones, less 1."""
    make_feeds, known = _VARIED[name]
    first = repeated = 0.0
    with epkit.InferenceSession(MODELS[name].path, providers=["cpu"], strict=True) as session:
        for _ in range(_REPEATS):  # A session's first runs are slow at any shape.
            session.run(None, make_feeds(known.start - known.step))
        for size in sizes:
            times = [_time_run(session, make_feeds(size)) for _ in range(1 + _REPEATS)]
            first += times[0]
            repeated += statistics.mean(times[1:])
    return first / repeated - 1


def _time_run(session: epkit.InferenceSession, inputs: Feeds) -> float:
    start = time.perf_counter()
    session.run(None, inputs)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_shapes", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_VARIED, default=list(_VARIED))
    rows, dearest = [], 0.0
    for name in parser.parse_args().models:
        _, sizes = _VARIED[name]
        shuffled = random.Random(0).sample(sizes, len(sizes))
        costs = [extra_cost(name, order) for order in (shuffled, sizes)]
        rows.append([name, f"{sizes[0]} to {sizes[-1]}", *(f"{cost:+.1%}" for cost in costs)])
        dearest = max(dearest, *costs)
    print(report.table(["Model", "Sizes", "In random order", "Each the largest yet"], rows))
    return int(dearest > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
