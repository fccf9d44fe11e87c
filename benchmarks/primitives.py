"""What real models cost on the example provider that has only the primitives, beside `cpu`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import epkit
from benchmarks import report
from benchmarks.catalog import MODELS
from benchmarks.llm.decoders import OnnxModel
from benchmarks.llm.models import folder_of
from benchmarks.processes import peak_memory
from benchmarks.runtimes import epkit_session

_DECODERS = ("smollm2-fp32", "smollm2-int4")
_NAMES = ("minilm", "vit", "resnet50", "resnet50-int8", "mobilenetv2", *_DECODERS)
_REPEATS = 3


def _open(name: str, provider: str) -> tuple[epkit.InferenceSession, Callable[[], object]]:
    """The session, and one run of it. A decoder's run is its next token."""
    if name in _DECODERS:
        session = epkit_session(folder_of(name) / "model.onnx", 1, provider)
        decoder = OnnxModel(folder_of(name), session, epkit.OrtValue).decoder(1, None)
        return session, lambda: decoder.feed(np.array([[504]]))
    session, feeds = epkit_session(MODELS[name].path, 1, provider), MODELS[name].feeds(1)
    return session, lambda: session.run(None, feeds)


def _seconds(action: Callable[[], object]) -> float:
    start = time.process_time()
    action()
    return time.process_time() - start


def _row(name: str) -> list[str]:
    start = time.process_time()
    session, run = _open(name, "primitive")
    opening = time.process_time() - start
    run()
    memory = peak_memory()
    cpu, run_on_cpu = _open(name, "cpu")
    ours, theirs = np.min([[_seconds(run), _seconds(run_on_cpu)] for _ in range(_REPEATS)], axis=0)
    counts = (f"{len(each.placement.nodes):,}" for each in (cpu, session))
    return [name, *counts, f"{opening:.1f} s", f"{memory / 1e6:.0f} MB", f"{ours / theirs:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.primitives", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_NAMES, default=_NAMES)
    names = parser.parse_args().models
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "EPKIT_CACHE_SIZE": "0"}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = list(fresh.map(_row, names))
    header = ["Model", "Nodes", "Decomposed", "Opening", "Peak memory", "Times as slow as `cpu`"]
    print(report.table(header, rows))


if __name__ == "__main__":
    main()
