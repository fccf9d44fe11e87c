"""One runtime with one model, in a process of its own.

It opens the model, saves its outputs and reports. Then each line it reads asks for a turn of so
many seconds.
"""

from __future__ import annotations

import statistics
import sys
import time

import numpy as np

from benchmarks.catalog import MODELS
from benchmarks.processes import peak_memory, replying, requests
from benchmarks.runtimes import RUNTIMES, Run, bfloat16_caveat, import_runtime

_FEWEST_RUNS = 3


def main(
    runtime: str, name: str, threads: str, batch: str, outputs_file: str, precision: str
) -> None:
    with replying() as reply:
        model = MODELS[name]
        feeds = model.feeds(int(batch))
        version = import_runtime(runtime)
        bfloat16 = precision == "bfloat16"
        start = time.perf_counter()
        run = RUNTIMES[runtime](model.path, feeds, int(threads), bfloat16)
        creation = time.perf_counter() - start
        np.savez(outputs_file, *run())
        caveat = bfloat16_caveat(runtime) if bfloat16 else ""
        reply({"version": version, "creation": creation, "caveat": caveat})
        for seconds in requests():
            median = _take_turn(run, seconds)
            reply({"median": median, "peak_memory": peak_memory()})


def _take_turn(run: Run, seconds: float) -> float:
    run()  # Wakes the threads, and refills the caches after the others' turns.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    main(*sys.argv[1:])
