"""Time programs written for onnxruntime on it and on epkit, taking turns. Prints Markdown."""

from __future__ import annotations

import argparse
import operator
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.clients import CLIENTS, command
from benchmarks.processes import ROOT
from epkit_tools._terminal import duration

_CALLS = 5


def _run(name: str, output: Path, on_epkit: bool, calls: int) -> tuple[float, float]:
    """The seconds of a call, and of the whole process."""
    start = time.perf_counter()
    subprocess.run(command(name, output, on_epkit=on_epkit, calls=calls), cwd=ROOT, check=True)
    elapsed = time.perf_counter() - start
    with np.load(output) as saved:
        return float(saved["seconds"]), elapsed


def _row(name: str, output: Path, turns: int) -> list[str]:
    calls: dict[bool, list[float]] = {False: [], True: []}
    processes: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(turns):
        order = (True, False) if turn % 2 else (False, True)
        # The first pair fills the compile cache, so the second has an ordinary later start.
        for on_epkit in order:
            calls[on_epkit].append(_run(name, output, on_epkit, _CALLS)[0])
        for on_epkit in order:
            processes[on_epkit].append(_run(name, output, on_epkit, 0)[1])
    cells = [name]
    for times in (calls, processes):
        theirs, ours = map(statistics.median, times.values())
        # A shared host has slow spells, which two neighbouring processes mostly have in common.
        speed = statistics.median(map(operator.truediv, times[False], times[True]))
        cells += [duration(theirs), duration(ours), f"{speed:.2f}x"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    print("| Client | Call: onnxruntime | epkit | Speed | Process: onnxruntime | epkit | Speed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.clients:
            cells = _row(name, Path(scratch, "answers.npz"), max(1, options.turns))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
