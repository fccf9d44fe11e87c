"""epkit's `libonnxruntime` beside onnxruntime's: one call from C, and onnxruntime-genai's decoding.

Both sides take short turns, and each pair of turns gives one difference or ratio.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

import epkit_onnxruntime
from benchmarks.llm.models import folder_of
from benchmarks.ort_overhead import RELU
from benchmarks.plugin_hosts import ONNXRUNTIME_CPP, real_onnxruntime
from benchmarks.plugin_overhead import MAX_EXTRA_MICROSECONDS
from benchmarks.processes import WorkerProcess, rotated
from benchmarks.report import machine, table

NATIVE_CLIENTS = ONNXRUNTIME_CPP.with_name("native-clients")
MIN_DECODING_RATIO = 1.3
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
TOKENS = 64


def time_calls(folder: Path) -> dict[str, tuple[float, float]]:
    """By the way of calling: the median microseconds on onnxruntime, and of what epkit adds."""
    headers = ONNXRUNTIME_CPP / "include/onnxruntime/core/session"
    source, program = Path(__file__).with_name("c_api_calls.c"), folder / "calls"
    subprocess.run(["cc", "-O2", f"-I{headers}", source, "-o", program, "-pthread"], check=True)
    onnx.save(onnx.parser.parse_model(RELU), model := folder / "relu.onnx")
    (theirs,) = Path(real_onnxruntime().__file__).parent.glob("capi/libonnxruntime.so*")
    command = [program, model, theirs, Path(epkit_onnxruntime.get_c_library_path())]
    turns = collections.defaultdict(list)
    for line in subprocess.check_output(command, text=True).splitlines():
        way, first, second = line.split("\t")
        turns[way].append((float(first), float(second) - float(first)))
    return {
        way: (statistics.median(t for t, _ in pairs), statistics.median(d for _, d in pairs))
        for way, pairs in turns.items()
    }


@contextlib.contextmanager
def genai_on_both(model: Path, logs: Path) -> Iterator[list[WorkerProcess]]:
    """Workers on onnxruntime, and under `epkit exec --strict`."""
    module = "benchmarks.llm.genai_worker"
    starts = {module: [], "epkit_tools": ["exec", "--strict", "-m", module]}
    environment = os.environ | {"PYTHONPATH": str(NATIVE_CLIENTS), "ORT_DISABLE_TELEMETRY": "1"}
    with contextlib.ExitStack() as cleanup:
        workers = []
        for name, flags in starts.items():
            arguments = [*flags, model]
            worker = WorkerProcess(sys.executable, name, arguments, logs / name, environment)
            cleanup.callback(worker.close)
            workers.append(worker)
            worker.reply()
        yield workers
        if failures := [worker.failure for worker in workers if worker.failure]:
            raise RuntimeError(failures)


def time_decoding(model: str, turns: int, logs: Path) -> tuple[float, float, float]:
    """The median tokens a second on onnxruntime and on epkit, and the median of their ratios."""
    with genai_on_both(folder_of(model), logs) as workers:
        replies = [
            {worker: worker.ask([QUESTION, TOKENS]) for worker in rotated(workers, turn)}
            for turn in range(turns + 1)
        ]
    theirs, ours = ([1 / each[worker]["seconds"] for each in replies[1:]] for worker in workers)
    ratios = [b / a for a, b in zip(theirs, ours, strict=True)]
    return statistics.median(theirs), statistics.median(ours), statistics.median(ratios)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2-int4"])
    parser.add_argument("--turns", type=int, default=15, help="of decoding; 0 for none")
    given = parser.parse_args(arguments)
    print(f"{machine()}; onnxruntime {real_onnxruntime().__version__}; medians of turns.\n")

    with tempfile.TemporaryDirectory() as folder:
        calls = time_calls(Path(folder))
        rows = [[way, f"{t:.1f} µs", f"{extra:+.1f} µs"] for way, (t, extra) in calls.items()]
        print(table(["One Relu, called from C", "onnxruntime", "epkit"], rows))
        missed = any(extra > MAX_EXTRA_MICROSECONDS for _, extra in calls.values())

        rows = []
        for model in given.models if given.turns else ():
            theirs, ours, ratio = time_decoding(model, given.turns, Path(folder))
            rows.append([model, f"{theirs:.0f}", f"{ours:.0f}", f"{ratio:.2f}x"])
            missed |= ratio < MIN_DECODING_RATIO
        print()
        print(table(["onnxruntime-genai, tokens a second", "onnxruntime", "epkit", "Speed"], rows))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
