"""Timing runtimes on one model, each in its own process, taking turns."""

from __future__ import annotations

import contextlib
import math
import statistics
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import expected_by_runtime, expected_of_peers, relative_error
from benchmarks.catalog import Model
from benchmarks.processes import WorkerProcess, rotated

BFLOAT16_TOLERANCE = 0.02


@dataclass(frozen=True)
class Setup:
    """`pythons` gives the interpreter of each runtime. A turn lasts at least `seconds`."""

    pythons: Mapping[str, str]
    threads: int
    batch: int
    turns: int
    seconds: float
    precision: str = "model"


@dataclass
class Measurement:
    """Times are in seconds and memory in bytes. `error` is relative L2, against onnxruntime.

    `caveat` says how the runtime falls short of the precision that was asked for.
    """

    version: str = ""
    creation: float | None = None
    turns: list[float] = field(default_factory=list)
    peak_memory: int | None = None
    error: float | None = None
    tolerance: float = 0.0
    failure: str | None = None
    caveat: str = ""

    @property
    def median(self) -> float | None:
        return statistics.median(self.turns) if self.turns and not self.failure else None


class _Worker:
    """One runtime's process, and what has been measured of it."""

    def __init__(self, runtime: str, model: Model, setup: Setup, scratch: Path) -> None:
        self.measurement = Measurement()
        self._outputs = scratch / f"{runtime}.npz"
        arguments = (
            runtime,
            model.name,
            setup.threads,
            setup.batch,
            self._outputs,
            setup.precision,
        )
        log = scratch / f"{runtime}.log"
        self._process = WorkerProcess(setup.pythons[runtime], "benchmarks.worker", arguments, log)

    def wait_until_open(self) -> None:
        if reply := self._process.reply():
            self.measurement.version = reply["version"]
            self.measurement.creation = reply["creation"]
            self.measurement.caveat = reply["caveat"]
        self.measurement.failure = self._process.failure

    def take_turn(self, seconds: float) -> None:
        if reply := self._process.ask(seconds):
            self.measurement.turns.append(reply["median"])
            self.measurement.peak_memory = reply["peak_memory"]
        self.measurement.failure = self._process.failure

    def outputs(self) -> list[Any]:
        with np.load(self._outputs) as archive:
            return list(archive.values())

    def close(self) -> None:
        self._process.close()


def measure(model: Model, setup: Setup) -> dict[str, Measurement]:
    feeds = model.feeds(setup.batch)
    if setup.precision == "bfloat16":
        expected, tolerance = expected_of_peers(model, feeds)
        # OpenVINO's error is reported, whatever it is.
        limits = {"epkit": BFLOAT16_TOLERANCE, "openvino": math.inf}
        checks = {name: (expected, max(tolerance, limits.get(name, 0))) for name in setup.pythons}
    else:
        checks = expected_by_runtime(model, feeds, setup.pythons, setup.threads)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers: dict[str, _Worker] = {}
        for runtime in (runtime for runtime in setup.pythons if runtime not in model.not_for):
            _read_ahead(model.path)
            worker = workers[runtime] = _Worker(runtime, model, setup, scratch)
            stack.callback(worker.close)
            worker.wait_until_open()
            if not worker.measurement.failure:
                expected, tolerance = checks[runtime]
                worker.measurement.error = relative_error(worker.outputs(), expected)
                worker.measurement.tolerance = tolerance
        for turn in range(setup.turns):
            for worker in rotated(list(workers.values()), turn):
                worker.take_turn(setup.seconds)
    return {runtime: worker.measurement for runtime, worker in workers.items()}


def _read_ahead(path: Path) -> None:
    """No runtime's creation time should include the disk."""
    with path.open("rb") as file:
        while file.read(2**24):
            pass
