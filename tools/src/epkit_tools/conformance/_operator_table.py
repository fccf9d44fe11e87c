"""A provider's page of supported operators, in Markdown."""

from __future__ import annotations

import importlib.metadata
import re
from collections import defaultdict
from collections.abc import Sequence

from epkit_tools._terminal import printable
from epkit_tools.conformance._results import Report, Result, count


def operator_table(report: Report) -> str:
    """Every operator that has a case, with how many of its cases pass and why the rest do not."""
    results = [r for r in report.results if r.case.suite in ("node", "expanded", "shapes")]
    by_operator = defaultdict(list)
    for result in results:
        by_operator[result.case.operator].append(result)
    node_cases = [result for result in results if result.case.suite == "node"]
    twins = [result for result in results if result.case.suite == "expanded"]
    lines = [
        f"# Operators of the {_text(report.provider)} provider",
        "",
        "Written by `epkit test --table`; do not edit.",
        "",
        f"The provider passes {_score(node_cases) or 'no'} node cases of onnx "
        f"{importlib.metadata.version('onnx')}, {_score(twins) or 'no'} expanded twins, and cases "
        f"of {len(report.operators)} distinct operators.",
        "An expanded twin is a node case with its operator replaced by that operator's definition.",
        "Operators for which there is no case are not listed.",
        "",
        "| Operator | Node cases | Expanded twins | Generated shapes | Why not all |",
        "|---|--:|--:|--:|---|",
    ]
    for operator, own in sorted(by_operator.items()):
        scores = (
            _score([result for result in own if result.case.suite == suite])
            for suite in ("node", "expanded", "shapes")
        )
        reasons = dict.fromkeys(_text(result.reason) for result in own if result.reason)
        lines.append(f"| {operator} | {' | '.join(scores)} | {' '.join(reasons)} |")
    return "\n".join(lines) + "\n"


def _score(results: Sequence[Result]) -> str:
    return f"{count(results)['passed']:,} of {len(results):,}" if results else ""


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", printable(text))
