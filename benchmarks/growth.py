"""How the time and memory of session creation grow with a graph. Fails unless that is linear."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.large_graphs import FORMS, INPUT_SHAPE
from benchmarks.processes import peak_memory
from benchmarks.runtimes import import_runtime, open_epkit
from epkit_tools._terminal import duration

LIMIT = 1.5
"""How much more a node may cost in the large graph, whose objects no longer fit in the caches."""


def _cost(path: Path) -> tuple[float, int]:
    """The seconds and the bytes that it takes to open the model and answer once."""
    import_runtime("epkit")
    before, start = peak_memory(), time.perf_counter()
    open_epkit(path, {"x": np.ones(INPUT_SHAPE, np.float32)}, threads=1)()
    return time.perf_counter() - start, peak_memory() - before


def _cost_in_new_process(form: str, nodes: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(FORMS[form](nodes).SerializeToString())
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(_cost, (path,))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--nodes", nargs=2, type=int, default=[5_000, 50_000])
    options = parser.parse_args()
    os.environ["EPKIT_CACHE_SIZE"] = "0"

    few, many = options.nodes
    rows, steepest = [], 0.0
    for form in options.forms:
        print(f"opening {form}", file=sys.stderr)
        small, large = (_cost_in_new_process(form, nodes) for nodes in (few, many))
        growths = [after / before for before, after in zip(small, large, strict=True)]
        costs = (f"{duration(seconds)}, {size / 1e6:.0f} MB" for seconds, size in (small, large))
        rows.append([form, *costs, *(f"{growth:.1f}x" for growth in growths)])
        steepest = max(steepest, *growths)
    print(report.table(["Graph", f"{few:,} nodes", f"{many:,} nodes", "Time", "Memory"], rows))
    return int(steepest > LIMIT * many / few)


if __name__ == "__main__":
    sys.exit(main())
