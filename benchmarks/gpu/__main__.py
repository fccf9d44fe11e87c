"""Time the CUDA provider beside torch, torch.compile and, if it is installed, onnxruntime-gpu."""

from __future__ import annotations

import argparse
import statistics
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.agreement import relative_error
from benchmarks.gpu import decoder, encoders
from benchmarks.gpu.case import TOLERANCES, Case, Setting
from benchmarks.gpu.contenders import Step, contenders, reference
from benchmarks.processes import rotated

_SCENARIOS = ("fixed", "lengths", "decoding")
_GOAL = 1.2


class _Comparison:
    """Prints a line for each runtime on each case, and keeps epkit's speed beside the best peer."""

    def __init__(self, is_rehearsal: bool) -> None:
        self._warm_up, self._turns, self._steps = (2, 1, 1) if is_rehearsal else (10, 7, 30)
        self.speeds: list[float] = []
        self.problems: list[str] = []

    def add(self, case: Case, setting: Setting) -> None:
        title = f"{case.title}, {setting.precision}"
        print(f"\n{title}", flush=True)
        expected = self._warm(reference(case))
        runs, errors = {}, {}
        for name, open_case in contenders(case, setting).items():
            try:
                run = open_case()
                errors[name] = relative_error([self._warm(run)], [expected])
                runs[name] = run
            except Exception as error:  # A borrowed GPU is too rare to lose the other figures.
                traceback.print_exc(limit=-3)
                self.problems.append(f"{title}: {name} failed with {type(error).__name__}")
        times = self._time(runs)
        for name, seconds in times.items():
            print(f"  {name:14} {1000 * seconds:8.3f} ms   error {errors[name]:.1e}", flush=True)
            if errors[name] > TOLERANCES[setting.precision]:
                self.problems.append(f"{title}: {name} is too far from torch in float32")
        if (own := times.pop("epkit", None)) and times:
            self.speeds.append(min(times.values()) / own)
            print(f"  epkit has {self.speeds[-1]:.2f}x the best peer's speed", flush=True)

    def _warm(self, run: Step) -> Any:
        """The result of the last step before those that are timed."""
        for step in range(self._warm_up):
            result = run(step)
        return (result.cpu() if torch.is_tensor(result) else result).numpy().astype(np.float32)

    def _time(self, runs: dict[str, Step]) -> dict[str, float]:
        """The median over the turns of a step's mean time. No runtime does a step twice."""
        turns: dict[str, list[float]] = {name: [] for name in runs}
        for turn in range(self._turns):
            first = self._warm_up + turn * self._steps
            for name, run in rotated(list(runs.items()), turn):
                start = time.perf_counter()
                for step in range(first, first + self._steps):
                    run(step)
                turns[name].append((time.perf_counter() - start) / self._steps)
        return {name: statistics.median(each) for name, each in turns.items()}


def _cases(options: argparse.Namespace, setting: Setting) -> Iterator[Case]:
    if "fixed" in options.scenarios:
        for name in options.models:
            for batch in options.batch:
                yield encoders.fixed_shape(name, batch, setting)
    if "lengths" in options.scenarios:
        yield encoders.unseen_lengths(setting)
    if "decoding" in options.scenarios:
        yield decoder.decoding(setting)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--scenarios", nargs="+", choices=_SCENARIOS, default=_SCENARIOS)
    add("--models", nargs="+", choices=encoders.NETWORKS, default=list(encoders.NETWORKS))
    add("--precision", nargs="+", choices=TOLERANCES, default=["float16", "tf32"])
    add("--batch", nargs="+", type=int, default=[1, 32], help="of the fixed shapes")
    add("--rehearse", action="store_true", help="try this program without a GPU, on tiny networks")
    return parser.parse_args()


def main() -> None:
    options = _parse()
    if options.rehearse:
        print("This is a rehearsal: the times mean nothing.")
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    else:
        raise SystemExit("torch finds no GPU, and only a real one gives timings")
    comparison = _Comparison(options.rehearse)
    with torch.no_grad():
        for precision in options.precision:
            setting = Setting(precision, options.rehearse)
            for case in _cases(options, setting):
                comparison.add(case, setting)
    if comparison.speeds:
        mean = statistics.geometric_mean(comparison.speeds)
        print(f"\nGeometric mean: {mean:.2f}x the best peer's speed. The goal is {_GOAL}x.")
    if comparison.problems:
        raise SystemExit("\n".join(comparison.problems))


if __name__ == "__main__":
    main()
