"""Requests a second and their 99th percentile, with several threads calling one session."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.agreement import expected_by_runtime, relative_error
from benchmarks.catalog import MODELS, Model
from benchmarks.prepare import model_named
from benchmarks.processes import WorkerProcess, rotated
from benchmarks.run import positive
from benchmarks.serving_worker import SERVERS
from epkit_tools._terminal import duration

_DEFAULT_MODELS = ("minilm", "minilm-int8", "resnet50", "resnet50-int8", "mobilenetv2")


@dataclass
class Load:
    """What one server did for one number of callers: each turn's rate, and every latency."""

    rates: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.rate:,.1f}/s, {duration(float(np.percentile(self.latencies, 99)))}"

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


def _answer(name: str, process: WorkerProcess, reply: Any) -> Any:
    if process.failure:
        raise SystemExit(f"{name} failed: {process.failure}")
    return reply


def _start(
    model: Model, options: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[str, WorkerProcess]:
    """A process for each server that can run the model, once its answer has been checked."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    runtimes = {name: name.partition(",")[0] for name in options.servers}
    checks = expected_by_runtime(model, model.feeds(1), runtimes.values(), options.cores)
    processes = {}
    for name, runtime in runtimes.items():
        if runtime in model.not_for:
            continue
        python = sys.executable if runtime == "epkit" else os.path.abspath(options.peers_python)
        outputs, log = scratch / f"{name}.npz", scratch / f"{name}.log"
        arguments = (name, model.name, options.cores, outputs)
        process = WorkerProcess(python, "benchmarks.serving_worker", arguments, log)
        processes[name] = stack.enter_context(contextlib.closing(process))
        _answer(name, process, process.reply())
        expected, tolerance = checks[runtime]
        with np.load(outputs) as archive:
            if (error := relative_error(list(archive.values()), expected)) > tolerance:
                raise SystemExit(f"{name} has a relative error of {error:.2g} on {model.name}")
    return processes


def _measure(
    processes: Mapping[str, WorkerProcess], callers: int, options: argparse.Namespace
) -> dict[str, Load]:
    loads = {name: Load() for name in processes}
    for turn in range(options.turns):
        for name, process in rotated(list(processes.items()), turn):
            reply = _answer(name, process, process.ask([callers, options.seconds]))
            loads[name].rates.append(reply["rate"])
            loads[name].latencies += reply["latencies"]
    return loads


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=model_named, help=f"by default {', '.join(_DEFAULT_MODELS)}")
    add("--callers", nargs="+", type=positive, default=[1, 4, 16])
    add("--cores", type=positive, default=report.usable_cores())
    peers = [name for name in SERVERS if name != "epkit"]
    add("--peers", nargs="+", choices=peers, default=peers)
    add("--turns", type=positive, default=3, help="of each server, for each number of callers")
    add("--seconds", type=float, default=1.0, help="the least length of a turn")
    add("--peers-python", default=sys.executable, help="has the peers")
    options = parser.parse_args(arguments)
    options.servers = ["epkit", *options.peers]
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    rows = []
    speeds: dict[int, list[float]] = {callers: [] for callers in options.callers}
    for model in options.models or [MODELS[name] for name in _DEFAULT_MODELS]:
        print(f"serving {model.name}", file=sys.stderr)
        with contextlib.ExitStack() as stack:
            processes = _start(model, options, stack)
            for callers in options.callers:
                loads = _measure(processes, callers, options)
                cells = [str(loads.get(name, "n/a")) for name in options.servers]
                speed = loads.pop("epkit").rate / max(load.rate for load in loads.values())
                speeds[callers].append(speed)
                rows.append([model.title, str(callers), *cells, f"{speed:.2f}x"])
    for callers, each in speeds.items():
        mean = f"{statistics.geometric_mean(each):.2f}x"
        rows.append(["Geometric mean", str(callers), *[""] * len(options.servers), mean])
    print(f"{report.machine()}. Requests a second, and the 99th percentile of their times:\n")
    print(report.table(["Model", "Callers", *options.servers, "vs best peer"], rows))


if __name__ == "__main__":
    main()
