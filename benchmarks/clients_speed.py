"""Time programs written for onnxruntime on it and on epkit, taking turns. Prints Markdown."""

from __future__ import annotations

import argparse
import contextlib
import functools
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.clients import CLIENTS, environment, python_arguments
from benchmarks.processes import ROOT, WorkerProcess, rotated
from epkit_tools._terminal import duration


def _compared(timers: Sequence[Callable[[], float]], turns: int) -> list[str]:
    """The cells for onnxruntime's time, epkit's and their ratio."""
    times: list[list[float]] = [[], []]
    for turn in range(turns):
        for side in rotated([0, 1], turn):
            times[side].append(timers[side]())
    # A shared host has slow spells, which two neighbouring calls mostly have in common.
    speed = statistics.median(map(operator.truediv, *times))
    return [*(duration(statistics.median(each)) for each in times), f"{speed:.2f}x"]


def _checked(worker: WorkerProcess, reply: object) -> None:
    if reply is None:
        sys.exit(f"a client has failed, with {worker.failure}")


def _call(worker: WorkerProcess, way: str) -> float:
    _checked(worker, seconds := worker.ask(way))
    return float(seconds)


def _process(arguments: list[str], variables: dict[str, str]) -> float:
    start, nothing = time.perf_counter(), subprocess.DEVNULL
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=ROOT, env=variables, stdin=nothing, stdout=nothing, check=True)
    return time.perf_counter() - start


def _rows(name: str, scratch: Path, turns: int, starts: int) -> list[list[str]]:
    """One for each way of doing the job. The first also has the times of whole processes."""
    client, rows = CLIENTS[name], []
    variables = environment(needs_torch=client.needs_torch)
    program = ("benchmarks.clients", name, scratch / "answers.npz")
    sides = [python_arguments(*program, on_epkit=on_epkit) for on_epkit in (False, True)]
    with contextlib.ExitStack() as stack:
        workers = []
        for _, module, *arguments in sides:
            worker = WorkerProcess(sys.executable, module, arguments, scratch / "log", variables)
            workers.append(stack.enter_context(contextlib.closing(worker)))
            _checked(worker, worker.reply())
        for way in client.ways:
            calls = [functools.partial(_call, worker, way) for worker in workers]
            rows.append([", ".join(filter(None, [name, way])), *_compared(calls, turns)])
    if starts > 0:  # The compile cache is warm by now.
        rows[0] += _compared(
            [functools.partial(_process, each, variables) for each in sides], starts
        )
    return [[*row, "", "", ""][:7] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--turns", type=int, default=7, help="calls on each runtime")
    parser.add_argument("--starts", type=int, default=3, help="whole processes on each runtime")
    options = parser.parse_args()
    print("| Client | Call: onnxruntime | epkit | Speed | Process: onnxruntime | epkit | Speed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.clients:
            for cells in _rows(name, Path(scratch), max(1, options.turns), options.starts):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
