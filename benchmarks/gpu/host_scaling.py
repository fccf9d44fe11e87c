"""Time the CPU provider from 1 to 16 threads, and under load, beside onnxruntime.

Machines with a GPU have many cores too. They may have no network, so the models are built here.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

import torch

from benchmarks import report, run, serving
from benchmarks.catalog import MODELS
from benchmarks.gpu import encoders
from benchmarks.gpu.case import Setting


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny networks, and one turn")
    setting = Setting("float32", parser.parse_args().rehearse)
    names = list(encoders.NETWORKS)
    threads = [str(count) for count in (1, 2, 4, 8, 16) if count <= report.usable_cores()]
    turns = ["--turns", "1", "--seconds", "0"] if setting.is_rehearsal else ["--turns", "3"]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["EPKIT_MODELS"] = folder
        for name in names:
            MODELS[name].path.write_bytes(encoders.export(name, MODELS[name].feeds(1), setting))
        runtimes = ["--runtimes", "epkit", "onnxruntime"]
        status = run.main([*names, "--threads", *threads, *runtimes, *turns])
        serving.main([*names, "--peers", "onnxruntime", "onnxruntime, 1 thread", *turns])
    return status


if __name__ == "__main__":
    sys.exit(main())
