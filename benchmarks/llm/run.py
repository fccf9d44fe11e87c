"""Time a language model on epkit, onnxruntime and llama.cpp, and show each target as met or missed.

Fails if a runtime fails or gives a wrong answer, but not for a missed speed or memory target.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.llm.figures import Figure, as_table
from benchmarks.llm.harness import RUNTIMES, Harness
from benchmarks.llm.scenarios import SCENARIOS
from benchmarks.report import machine, usable_cores
from benchmarks.run import positive


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.run", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    add("--runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    add("--threads", type=positive, default=usable_cores())
    add("--turns", type=positive, default=5, help="of each runtime, in each timed scenario")
    add("--peers-python", default=sys.executable, help="has the peers, and the models' builders")
    add("--markdown", type=Path, metavar="FILE", help="write the report here too")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.scenarios if name not in SCENARIOS]:
        parser.error(f"no scenario {unknown[0]!r}; there are {', '.join(SCENARIOS)}")
    return options


def _report(harness: Harness, figures: Sequence[Figure]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in harness.versions.items())
    parts = [
        f"{machine()}; {versions}. Threads: {harness.threads}, turns: {harness.turns}.",
        as_table(figures, harness.runtimes),
        *(f"**{problem}**" for problem in harness.problems),
    ]
    if "onnxruntime" not in harness.runtimes:
        parts.append("Without onnxruntime, no answer was checked.")
    return "\n\n".join(parts) + "\n"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    runtimes = [runtime for runtime in RUNTIMES if runtime in options.runtimes]
    peers_python = os.path.abspath(options.peers_python)
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(runtimes, peers_python, options.threads, options.turns, Path(scratch))
        with contextlib.closing(harness):
            for name in options.scenarios or SCENARIOS:
                start = time.perf_counter()
                figures += SCENARIOS[name](harness)
                print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)

    report = _report(harness, figures)
    print(report, end="")
    if options.markdown:
        options.markdown.write_text(report, encoding="utf-8")
    return int(bool(harness.problems))


if __name__ == "__main__":
    sys.exit(main())
