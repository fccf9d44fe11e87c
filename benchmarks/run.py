"""Time epkit beside onnxruntime and OpenVINO. Fails if a runtime fails or gives a wrong answer."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, report
from benchmarks.catalog import HEADLINE
from benchmarks.measurement import Setup, measure
from benchmarks.prepare import model_named
from benchmarks.processes import ROOT
from benchmarks.runtimes import RUNTIMES


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=model_named, help="by default the headline models")
    add("--threads", nargs="+", type=positive, default=[report.usable_cores()])
    add("--batch", nargs="+", type=positive, default=[1])
    add("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    add("--precision", choices=["model", "bfloat16"], default="model", help="of epkit and OpenVINO")
    add("--turns", type=positive, default=7, help="of each runtime, on each model")
    add("--seconds", type=float, default=0.4, help="the least length of a turn")
    add("--peers-python", default=sys.executable, help="has the peers, and torch for exports")
    add("--markdown", type=Path, metavar="FILE", help="write the report here too")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--chart", type=Path, metavar="FILE", help="draw the first table here, as SVG")
    options = parser.parse_args(arguments)
    if untimed := [model.name for model in options.models if not model.timed]:
        parser.error(f"the outputs of {untimed[0]} cannot be checked here, so it is not timed")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    models = options.models or HEADLINE
    peers_python = os.path.abspath(options.peers_python)
    needed = [name for model in models for name in (model.name, model.quantized_from) if name]
    subprocess.run([peers_python, "-m", "benchmarks.prepare", *needed], cwd=ROOT, check=True)
    pythons = dict.fromkeys(options.runtimes, peers_python)
    if "epkit" in pythons:
        pythons["epkit"] = sys.executable

    sections = []
    for threads, batch in itertools.product(options.threads, options.batch):
        setup = Setup(pythons, threads, batch, options.turns, options.seconds, options.precision)
        rows = []
        for model in models:
            print(f"timing {model.name}, threads {threads}, batch {batch}", file=sys.stderr)
            rows.append(report.Row(model, measure(model, setup)))
        sections.append(report.Section(setup, rows))

    markdown = report.as_markdown(sections)
    print(markdown, end="")
    if options.markdown:
        options.markdown.write_text(markdown, encoding="utf-8")
    if options.chart:
        options.chart.write_text(chart.as_svg(sections[0]), encoding="utf-8")
    if options.json:
        options.json.write_text(json.dumps(report.as_json(sections), indent=2) + "\n")
    return int(any(any(row.problems()) for section in sections for row in section.rows))


if __name__ == "__main__":
    sys.exit(main())
