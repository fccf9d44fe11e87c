"""What the CPU provider's Windows wheel takes on Wine, beside this build on Linux.

The two take turns, and each pair of turns gives one ratio. `make bench-windows` installs the wheel.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import epkit
from benchmarks.catalog import MODELS, model_folder

MAX_RATIO = 1.15
RUNS_IN_A_TURN = 3
# Longer than idle workers spin.
PAUSE_SECONDS = 0.01

_ROOT = Path(__file__).parents[1]


def serve(name: str, threads: int) -> None:
    """Answers each line with the seconds of a run."""
    options = epkit.SessionOptions()
    options.intra_op_num_threads = threads
    session = epkit.InferenceSession(MODELS[name].path, options, ["cpu"], strict=True)
    feeds = MODELS[name].feeds(1)
    for _ in sys.stdin:
        times = []
        for _ in range(1 + RUNS_IN_A_TURN):
            start = time.perf_counter()
            session.run(None, feeds)
            times.append(time.perf_counter() - start)
        time.sleep(PAUSE_SECONDS)
        print(json.dumps(statistics.median(times[1:])), flush=True)


def take_turn(worker: subprocess.Popen[str]) -> float:
    assert worker.stdin is not None
    assert worker.stdout is not None
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline() or sys.exit("A worker has ended."))


def compare(name: str, threads: int, turns: int) -> tuple[float, float, float]:
    """The median seconds on Linux and on Wine, and the median ratio."""
    folder = Path(os.environ.get("EPKIT_WINDOWS", _ROOT / "build/windows")).resolve()
    on_wine = [str(_ROOT / "tests/windows/wine"), f"Z:{folder}/venv/Scripts/python.exe"]
    arguments = ["-m", "benchmarks.wine", "--serve", name, "--threads", str(threads)]
    with contextlib.ExitStack() as stack:
        linux, wine = (
            stack.enter_context(
                subprocess.Popen(
                    [*python, *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=_ROOT,
                    env=os.environ | {"EPKIT_MODELS": models, "OPENBLAS_NUM_THREADS": "1"},
                )
            )
            for python, models in (
                ([sys.executable], str(model_folder())),
                (on_wine, f"Z:{model_folder()}"),
            )
        )
        seconds: dict[object, list[float]] = {linux: [], wine: []}
        for turn in range(1 + turns):
            for worker in (linux, wine) if turn % 2 else (wine, linux):
                seconds[worker].append(take_turn(worker))
    here, there = seconds[linux][1:], seconds[wine][1:]  # In the first, the other was starting.
    ratios = (second / first for first, second in zip(here, there, strict=True))
    return statistics.median(here), statistics.median(there), statistics.median(ratios)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if given.serve:
        serve(given.models[0], given.threads[0])
        return 0
    from benchmarks.report import machine, table  # They need Linux.

    rows, worst = [], 0.0
    for name in given.models:
        for threads in given.threads:
            *seconds, ratio = compare(name, threads, given.turns)
            times = [f"{each * 1e3:.1f} ms" for each in seconds]
            rows.append([MODELS[name].title, str(threads), *times, f"{ratio:.2f}"])
            worst = max(worst, ratio)
    print(f"{machine()}; medians of {given.turns} pairs of turns.\n")
    print(table(["Model", "Threads", "Linux", "Wine", "Ratio"], rows))
    return int(worst > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
