"""What `cpu` costs inside onnxruntime: for one call from C, and for whole models.

Both sides take short turns in one process, and each pair of turns gives one difference or ratio.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import epkit
import epkit_onnxruntime
from benchmarks.catalog import MODELS
from benchmarks.ort_overhead import MAX_RATIO, RELU, compare
from benchmarks.plugin_hosts import CHost, groups_of, open_inside, real_onnxruntime
from benchmarks.report import machine, table

MAX_EXTRA_MICROSECONDS = 6

_CALLERS = {"time": "The thread that started Python", "time-on-a-thread": "Another thread"}


def time_call(host: CHost, model: Path, task: str) -> tuple[float, float]:
    """The median microseconds of a run on onnxruntime alone, and of what the plugin adds."""
    outcome = host.run("cpu", model, [np.ones((1, 16), np.float32)], task)
    if outcome.status or outcome.groups != [("cpu", ["Relu"])]:
        raise SystemExit(outcome.stdout + outcome.stderr)
    turns = np.array([line.split() for line in outcome.lines("turn")], float)
    return statistics.median(turns[:, 0]), statistics.median(turns[:, 1] - turns[:, 0])


def open_both(model: str, threads: int) -> tuple[Any, Any]:
    """onnxruntime has its default options. Its own threads get no work, so they do not spin."""
    inside = open_inside(model, {"cpu": {"epkit.intra_op_num_threads": str(threads)}})
    if {provider for provider, _ in groups_of(inside)} != {"cpu"}:
        raise SystemExit(f"onnxruntime has kept some nodes of {model}")
    options = epkit.SessionOptions(intra_op_num_threads=threads)
    return epkit.InferenceSession(model, options, ["cpu"], strict=True), inside


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet50", "piper"])
    parser.add_argument("--threads", type=int, default=0, help="0 for all")
    parser.add_argument("--turns", type=int, default=60)
    given = parser.parse_args(arguments)
    onnxruntime = real_onnxruntime()
    print(f"{machine()}; onnxruntime {onnxruntime.__version__}; medians of pairs of turns.\n")

    rows, missed = [], False
    with tempfile.TemporaryDirectory() as folder:
        host, relu = CHost(Path(folder)), Path(folder, "relu.onnx")
        onnx.save(onnx.parser.parse_model(RELU), relu)
        for task, caller in _CALLERS.items():
            alone, extra = time_call(host, relu, task)
            missed |= extra > MAX_EXTRA_MICROSECONDS
            rows.append([caller, f"{alone:.1f} µs", f"{extra:+.1f} µs"])
    print(table(["One Relu, called from C by", "onnxruntime alone", "With `cpu` inside"], rows))

    rows = []
    onnxruntime.register_execution_provider_library("cpu", epkit_onnxruntime.get_library_path())
    for model in map(MODELS.__getitem__, given.models):
        open_pair = functools.partial(open_both, str(model.path), given.threads)
        seconds, ratio = compare(open_pair, model.feeds(1), given.turns)
        missed |= ratio > MAX_RATIO
        rows.append([model.title, f"{seconds * 1e3:.1f} ms", f"{ratio:.3f}"])
    print("\n" + table(["Model", "`cpu` in epkit", "Ratio inside onnxruntime"], rows))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
