"""One runtime with one model, in a process of its own.

It opens the model, saves its outputs and reports. Then each line it reads asks for a turn of so
many seconds.
"""

from __future__ import annotations

import json
import os
import re
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.catalog import MODELS
from benchmarks.runtimes import RUNTIMES, Run, import_runtime

_FEWEST_RUNS = 3


def main(runtime: str, name: str, threads: str, batch: str, outputs_file: str) -> None:
    with open(os.dup(1), "w", buffering=1) as replies:
        os.dup2(2, 1)
        model = MODELS[name]
        feeds = model.feeds(int(batch))
        version = import_runtime(runtime)
        start = time.perf_counter()
        run = RUNTIMES[runtime](model.path, feeds, int(threads))
        creation = time.perf_counter() - start
        np.savez(outputs_file, *run())
        print(json.dumps({"version": version, "creation": creation}), file=replies)
        for line in sys.stdin:
            median = _take_turn(run, float(line))
            print(json.dumps({"median": median, "peak_memory": peak_memory()}), file=replies)


def _take_turn(run: Run, seconds: float) -> float:
    run()  # Wakes the threads, and refills the caches after the others' turns.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_memory() -> int:
    """In bytes. On Linux `ru_maxrss` would include the parent's peak."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status.read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main(*sys.argv[1:])
