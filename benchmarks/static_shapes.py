"""What each further length costs, in memory and in the cache, on a provider with static shapes."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import epkit
import epkit.cache
from benchmarks import feeds, report, static_chip
from benchmarks.catalog import MODELS
from benchmarks.feeds import Feeds

_LENGTHS = (8, 12, 16, 20)
_CASES: dict[str, tuple[str, dict[str, object], Callable[[int], Feeds]]] = {
    static_chip.NAME: ("distilgpt2", {}, lambda size: feeds.next_tokens(1, cached=size)),
    "qnn": ("minilm", {"emulate": True}, lambda size: feeds.sentences(1, size)),
}


def _megabytes() -> tuple[float, float]:
    """The process's resident memory, and the size of the cache."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    stored = sum(entry.size for entry in epkit.cache.entries())
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, stored / 1e6


def _after_each_length(provider: str) -> list[tuple[float, float]]:
    model, options, make_feeds = _CASES[provider]
    path, providers, sizes = MODELS[model].path, [(provider, options)], []
    with (
        static_chip.registered(),
        epkit.InferenceSession(path, None, providers, strict=True) as session,
    ):
        for length in _LENGTHS:
            session.run(None, make_feeds(length))
            sizes.append(_megabytes())
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static_shapes", description=__doc__)
    parser.add_argument("--provider", choices=_CASES, default=static_chip.NAME)
    provider, rows = parser.parse_args().provider, []
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPKIT_CACHE_DIR"] = folder
        for source in ("compiled", "from the cache"):
            # A new process, which has no freed memory to use again.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                first, *_, last = process.submit(_after_each_length, provider).result()
            further = [(b - a) / (len(_LENGTHS) - 1) for a, b in zip(first, last, strict=True)]
            rows.append([source, *(f"{size:.1f}" for size in (*first, *further))])
    header = ["Plans", "First length: memory", "cache", "Each further one: memory", "cache"]
    print(f"{_CASES[provider][0]} on {provider}, in MB\n\n{report.table(header, rows)}")


if __name__ == "__main__":
    main()
