"""Time a whole process that answers once, imports included, on epkit and on onnxruntime."""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import epkit
from benchmarks import report
from benchmarks.agreement import expected_outputs, relative_error, tolerance_of
from benchmarks.catalog import HEADLINE, MODELS, Model
from benchmarks.prepare import model_named
from epkit_tools._terminal import duration

_PROGRAM = Path(__file__).with_name("first_answer.py")
_PEER = "onnxruntime"
_STARTS = (_PEER, "cache off", "first start", "second start", "compiled file")


def measure(model: Model, threads: int, turns: int, scratch: Path) -> dict[str, float]:
    """The median seconds of each kind of start. Raises `ValueError` on a wrong answer."""
    feeds = model.feeds(1)
    expected = expected_outputs(model, feeds, threads)
    cache, compiled = scratch / "cache", scratch / "model.epkit"
    epkit.compile(model.path, compiled, providers=["cpu"], strict=True)
    for name, array in feeds.items():
        np.save(scratch / f"{name.encode().hex()}.npy", array)

    def start(kind: str) -> float:
        if kind == "first start":
            shutil.rmtree(cache, ignore_errors=True)
        environment = os.environ | {
            "EPKIT_CACHE_DIR": str(cache),
            "EPKIT_CACHE_SIZE": "" if kind.endswith("start") else "0",
            "OPENBLAS_NUM_THREADS": "1",
            # An installed package has its bytecode, whatever this environment says.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(scratch.parent / "bytecode"),
        }
        runtime = _PEER if kind == _PEER else "epkit"
        path = compiled if kind == "compiled file" else model.path
        with tempfile.TemporaryDirectory(dir=scratch) as results:
            arguments = map(str, (runtime, path, threads, scratch, results))
            began = time.perf_counter()
            subprocess.run(
                [sys.executable, "-P", _PROGRAM, *arguments], env=environment, check=True
            )
            seconds = time.perf_counter() - began
            outputs = [np.load(f"{results}/{number}.npy") for number in range(len(expected))]
        if kind != _PEER and (error := relative_error(outputs, expected)) > tolerance_of(model):
            raise ValueError(f"{model.name} ({kind}) has a relative error of {error:.2g}")
        return seconds

    for kind in (_PEER, "first start"):  # Writes the bytecode, and fills the page cache.
        start(kind)
    rounds = [[start(kind) for kind in _STARTS] for _ in range(turns)]
    return dict(zip(_STARTS, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=model_named, help="by default the headline models and magika")
    add("--threads", type=int, default=report.usable_cores())
    add("--turns", type=int, default=5, help="of each kind of start, on each model")
    options = parser.parse_args(arguments)
    if options.threads < 1 or options.turns < 1:
        parser.error("--threads and --turns must be at least 1")

    rows = []
    with tempfile.TemporaryDirectory() as root:
        for model in options.models or (*HEADLINE, MODELS["magika"]):
            print(f"starting {model.name}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                times = measure(model, options.threads, options.turns, Path(scratch))
            peer = times.pop(_PEER)
            ours = (f"{duration(each)}, {each / peer:.2f}x" for each in times.values())
            size = f"{model.path.stat().st_size / 1e6:,.0f} MB"
            rows.append([model.title, size, duration(peer), *ours])
    print(f"{report.machine()}; threads: {options.threads}; median of {options.turns}.")
    print(f"Each time is also given as a multiple of {_PEER}'s.\n")
    print(report.table(["Model", "Size", *_STARTS], rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
