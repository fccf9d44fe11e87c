"""Timing runtimes on one model, each in its own process, taking turns."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import TOLERANCE, expected_of_peers, expected_outputs, relative_error
from benchmarks.catalog import Model

ROOT = Path(__file__).parents[1]

_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # numpy's own threads would spin beside the runtime's.
    "EPKIT_CACHE_SIZE": "0",  # Session creation is timed from the model itself.
}


@dataclass(frozen=True)
class Setup:
    """`pythons` gives the interpreter of each runtime. A turn lasts at least `seconds`."""

    pythons: Mapping[str, str]
    threads: int
    batch: int
    turns: int
    seconds: float


@dataclass
class Measurement:
    """Times are in seconds and memory in bytes. `error` is relative L2, against onnxruntime."""

    version: str = ""
    creation: float | None = None
    turns: list[float] = field(default_factory=list)
    peak_memory: int | None = None
    error: float | None = None
    tolerance: float = 0.0
    failure: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.turns) if self.turns and not self.failure else None


class _Worker:
    """Stopped between its turns, so that no spinning thread takes time from another runtime."""

    def __init__(self, runtime: str, model: Model, setup: Setup, scratch: Path) -> None:
        self.measurement = Measurement()
        self._outputs = scratch / f"{runtime}.npz"
        self._log = scratch / f"{runtime}.log"
        arguments = (runtime, model.name, setup.threads, setup.batch, self._outputs)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [setup.pythons[runtime], "-m", "benchmarks.worker", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=ROOT,
                env=os.environ | _ENVIRONMENT,
                bufsize=0,
            )

    def wait_until_open(self) -> None:
        if reply := self._reply():
            self.measurement.version = reply["version"]
            self.measurement.creation = reply["creation"]

    def take_turn(self, seconds: float) -> None:
        assert self._process.stdin is not None
        if self.measurement.failure:
            return
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{seconds}\n".encode())
        if reply := self._reply():
            self.measurement.turns.append(reply["median"])
            self.measurement.peak_memory = reply["peak_memory"]

    def outputs(self) -> list[Any]:
        with np.load(self._outputs) as archive:
            return list(archive.values())

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            self._process.send_signal(signal.SIGSTOP)
            return json.loads(line)
        status = self._process.wait()
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        self.measurement.failure = f"exit status {status}: {' '.join(map(str.strip, last_lines))}"
        return None


def measure(model: Model, setup: Setup) -> dict[str, Measurement]:
    feeds = model.feeds(setup.batch)
    checks = dict.fromkeys(setup.pythons, expected_of_peers(model, feeds))
    if "epkit" in checks and model.quantized_from:
        checks["epkit"] = expected_outputs(model, feeds, setup.threads), TOLERANCE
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
        order = list(workers.values())
        for turn in range(setup.turns):
            first = turn % len(order) if order else 0
            for worker in order[first:] + order[:first]:
                worker.take_turn(setup.seconds)
    return {runtime: worker.measurement for runtime, worker in workers.items()}


def _read_ahead(path: Path) -> None:
    """No runtime's creation time should include the disk."""
    with path.open("rb") as file:
        while file.read(2**24):
            pass
