"""Write the figures of one benchmark result into the README and the docs.

`make bench ARGS="--json docs/figures.json"` records the result. A page takes a part of it between
the lines `<!-- figures: NAME -->` and `<!-- end of figures -->`.
"""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from benchmarks import chart, report
from benchmarks.processes import ROOT
from benchmarks.report import Section

RESULT = ROOT / "docs/figures.json"
_PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
_CHART = ROOT / "docs/speed.svg"
_README_MODELS = ("minilm", "minilm-int8", "vit", "resnet50", "yolo", "whisper-decoder", "piper")
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(?=<!-- end of figures -->)", re.DOTALL)


def _headline(section: Section) -> str:
    networks = section.networks()
    speeds = [row.speed() or 0 for row in networks.rows]
    sentences = (
        f"Over {len(speeds)} neural networks on {section.setup.threads} cores, the CPU provider's "
        f"geometric mean is {networks.mean_speed():.2f} times the speed of the faster of "
        f"onnxruntime and OpenVINO. The single models range from {min(speeds):.2f} to "
        f"{max(speeds):.2f} times. These are some of them:"
    )
    shown = [row for row in section.rows if row.model.name in _README_MODELS]
    times = report.times_table(Section(section.setup, shown), with_means=False)
    return f"{textwrap.fill(sentences, 100)}\n\n{times}"


_PARTS: dict[str, Callable[[Section], str]] = {
    "headline": _headline,
    "times": report.times_table,
    "costs": report.costs_table,
}


def published() -> dict[Path, str]:
    """What each file that shows the recorded result should hold."""
    section, *_ = report.from_json(json.loads(RESULT.read_text(encoding="utf-8")))
    if problems := [problem for row in section.rows for problem in row.problems()]:
        raise SystemExit(f"the result is not fit to publish: {problems[0]}")

    def fill(block: re.Match[str]) -> str:
        return f"{block[1]}{_PARTS[block[2]](section)}\n"

    pages = {page: _BLOCK.sub(fill, page.read_text(encoding="utf-8")) for page in _PAGES}
    return pages | {_CHART: chart.as_svg(section.networks())}


if __name__ == "__main__":
    for path, text in published().items():
        path.write_text(text, encoding="utf-8")
