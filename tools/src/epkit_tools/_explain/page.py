"""A placement as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epkit import Placement
    from epkit_tools._explain.report import Report


def render(report: Report) -> str:
    """Names reach the page only as JSON, and its script shows them only as text."""
    placement = report.placement
    contents = {
        **placement.to_dict(),
        "title": report.title,
        "links": _links(placement),
        "sizes": list(map(report.size_of, placement.copies)),
        "fragmentation": list(map(str, report.fragmentation())),
        "timings": report.timing_rows(),
    }
    style, script = _asset("page.css"), _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        report=json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _links(placement: Placement) -> list[dict[str, Any]]:
    """For each pair of partitions, by position, the values that one hands to the other."""
    partitions = placement.partitions
    makers = {value: index for index, each in enumerate(partitions) for value in each.outputs}
    flows: dict[tuple[int, int], list[str]] = {}
    for target, partition in enumerate(partitions):
        for value in partition.inputs:
            if value in makers:
                flows.setdefault((makers[value], target), []).append(value)

    crossings = {
        (copy.value, end) for copy in placement.copies for end in (copy.source, copy.target)
    }
    links = []
    for (source, target), values in flows.items():
        ends = {partitions[source].provider, partitions[target].provider}
        copied = len(ends) == 2 and any((name, end) in crossings for name in values for end in ends)
        links.append({"source": source, "target": target, "values": values, "copied": copied})
    return links


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
