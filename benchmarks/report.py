"""The results of a benchmark run, as Markdown and as JSON."""

from __future__ import annotations

import dataclasses
import math
import os
import platform
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.agreement import TOLERANCE
from benchmarks.catalog import MODELS, Model
from benchmarks.measurement import Measurement, Setup
from epkit_tools._terminal import duration

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    model: Model
    measurements: dict[str, Measurement]

    def speed(self, *peers: str) -> float | None:
        """epkit's speed as a multiple of the fastest of `peers`, by default of all the others."""
        medians = {name: m.median for name, m in self.measurements.items() if m.median}
        own = medians.pop("epkit", None)
        others = [median for name, median in medians.items() if not peers or name in peers]
        return min(others) / own if own and others else None

    def problems(self) -> Iterator[str]:
        for runtime, measurement in self.measurements.items():
            if measurement.failure:
                yield f"{runtime} failed on {self.model.name}: {measurement.failure}"
            elif measurement.error is not None and measurement.error > measurement.tolerance:
                yield (
                    f"{runtime} disagrees on {self.model.name}: relative error "
                    f"{measurement.error:.2g}, where {measurement.tolerance:.2g} is allowed"
                )


@dataclass(frozen=True)
class Section:
    """The rows of one thread count and batch size."""

    setup: Setup
    rows: Sequence[Row]

    def mean_speed(self, *peers: str) -> float | None:
        """The geometric mean, or `None` unless every row has a speed."""
        speeds = [speed for row in self.rows if (speed := row.speed(*peers))]
        return statistics.geometric_mean(speeds) if 0 < len(speeds) == len(self.rows) else None

    def networks(self) -> Section:
        """Without the classical and toy models, whose large ratios would dominate a mean."""
        return Section(self.setup, [row for row in self.rows if row.model.is_network])


def as_markdown(sections: Sequence[Section]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in _versions(sections).items())
    parts = [f"{machine()}; {versions}."]
    for section in sections:
        parts += _section_as_markdown(section)
    return "\n\n".join(parts) + "\n"


def as_json(sections: Sequence[Section]) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "machine": machine(),
        "versions": _versions(sections),
        "sections": [
            {
                "threads": section.setup.threads,
                "batch": section.setup.batch,
                "precision": section.setup.precision,
                "turns": section.setup.turns,
                "seconds": section.setup.seconds,
                "runtimes": list(section.setup.pythons),
                "mean_speed": section.mean_speed(),
                "models": {row.model.name: _row_as_json(row) for row in section.rows},
            }
            for section in sections
        ],
    }


def from_json(result: dict[str, Any]) -> list[Section]:
    """What `as_json` was given, without the paths of the interpreters."""
    sections = []
    for each in result["sections"]:
        settings = {key: each[key] for key in ("threads", "batch", "turns", "seconds", "precision")}
        rows = [_row_from_json(name, row) for name, row in each["models"].items()]
        sections.append(Section(Setup(dict.fromkeys(each["runtimes"], ""), **settings), rows))
    return sections


def _row_from_json(name: str, row: dict[str, Any]) -> Row:
    def measurement(fields: dict[str, Any]) -> Measurement:
        stored = {field.name: fields[field.name] for field in dataclasses.fields(Measurement)}
        stored.update((key, math.inf) for key, figure in fields.items() if figure == "inf")
        return Measurement(**stored)

    return Row(MODELS[name], {key: measurement(each) for key, each in row["runtimes"].items()})


def _row_as_json(row: Row) -> dict[str, Any]:
    runtimes = {
        name: dataclasses.asdict(measurement) | {"median": measurement.median}
        for name, measurement in row.measurements.items()
    }
    for fields in runtimes.values():
        fields |= {name: "inf" for name, figure in fields.items() if figure == math.inf}
    return {"speed": row.speed(), "problems": list(row.problems()), "runtimes": runtimes}


def _section_as_markdown(section: Section) -> list[str]:
    setup = section.setup
    return [
        f"### Threads: {setup.threads}, batch: {setup.batch}",
        f"Median time of a run, over {setup.turns} turns, and epkit's speed beside its peers:",
        times_table(section),
        "Session creation, peak memory of the process, and relative L2 error:",
        costs_table(section),
        *(_about_bfloat16(section) if setup.precision == "bfloat16" else ()),
        *(f"**{problem}**" for row in section.rows for problem in row.problems()),
    ]


def times_table(section: Section, *, with_means: bool = True) -> str:
    runtimes = list(section.setup.pythons)

    def ratios(speed: Callable[..., float | None]) -> list[str]:
        return [f"{ratio:.2f}x" if ratio else "" for ratio in (speed("onnxruntime"), speed())]

    lines = [
        [*_cells(row, runtimes, lambda m: _duration(m.median)), *ratios(row.speed)]
        for row in section.rows
    ]
    networks = section.networks()
    means = {"Geometric mean of the neural networks": networks}
    if len(networks.rows) < len(section.rows):
        means["Geometric mean of all"] = section
    for title, rows in means.items():
        if with_means and rows.rows:
            lines.append([title, *[""] * len(runtimes), *ratios(rows.mean_speed)])
    return table(["Model", *runtimes, "vs onnxruntime", "vs faster peer"], lines)


def costs_table(section: Section) -> str:
    runtimes = list(section.setup.pythons)
    return table(["Model", *runtimes], [_cells(row, runtimes, _costs) for row in section.rows])


def _cells(row: Row, runtimes: Iterable[str], show: Callable[[Measurement], str]) -> list[str]:
    found = map(row.measurements.get, runtimes)
    figures = ("n/a" if m is None else "failed" if m.failure else show(m) for m in found)
    return [row.model.title, *figures]


def _about_bfloat16(section: Section) -> Iterator[str]:
    found = (item for row in section.rows for item in row.measurements.items())
    caveats = {name: m.caveat for name, m in found if m.caveat}
    yield "epkit and OpenVINO were asked for bfloat16."
    yield from (f"**{name}: {caveat}.**" for name, caveat in caveats.items())
    both = [row for row in section.rows if row.speed("openvino")]
    if mean := Section(section.setup, both).mean_speed("openvino"):
        yield f"epkit's speed beside OpenVINO, as a geometric mean of {len(both)}: {mean:.2f}x."
    if both and "openvino" not in caveats:
        worse = [
            row.model.title
            for row in both
            if (row.measurements["epkit"].error or 0)
            > max(row.measurements["openvino"].error or 0, TOLERANCE)
        ]
        yield f"epkit's error is larger than OpenVINO's on: {'; '.join(worse) or 'none'}."


def _costs(measurement: Measurement) -> str:
    megabytes = (measurement.peak_memory or 0) / 1e6
    return f"{_duration(measurement.creation)}, {megabytes:,.0f} MB, {measurement.error:.1e}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---", *(["--:"] * (len(headings) - 1))], *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else duration(seconds)


def _versions(sections: Sequence[Section]) -> dict[str, str]:
    rows = (row for section in sections for row in section.rows)
    found = (item for row in rows for item in row.measurements.items())
    return {name: m.version.split("-")[0] for name, m in found if m.version}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()}, {usable_cores()} cores"


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
