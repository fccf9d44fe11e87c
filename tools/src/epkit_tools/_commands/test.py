"""`epkit test`."""

# ruff: noqa: PT028 - `test` is a command here

from __future__ import annotations

import contextlib
import queue
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epkit_toolkit import whole_file
from epkit_tools import _arguments as shared, _outputs, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit_tools.conformance import Case, Report, Result, Runner

_SUITE_TITLES = {
    "node": "onnx node cases",
    "expanded": "their _expanded twins",
    "shapes": "generated shapes",
    "model": "small models",
    "fusion": "fusions",
    "graphs": "generated graphs",
    "contract": "contract",
}
_GRAPH_SUITES = ("fusion", "graphs")
_ALL = "all"
_MAX_SEEDS = 1_000_000
_MAX_JOBS = 256


def test(
    provider: Annotated[
        str, typer.Argument(metavar="PROVIDER", help="NAME[:KEY=VALUE,...], or a .py file.")
    ],
    operators: Annotated[
        list[str] | None, typer.Option("--op", metavar="OP[,OP...]", help="Only these operators.")
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--case", "-k", metavar="TEXT", help="Only cases with this in their name."),
    ] = None,
    suites: Annotated[
        list[str] | None, typer.Option("--suite", metavar="SUITE", help=", ".join(_SUITE_TITLES))
    ] = None,
    known_failures: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="In place of the provider's own list.")
    ] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE.md", help="Write the table of operators.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="The seconds that one case may take.")] = 60.0,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="List declined cases and known failures too.")
    ] = False,
    as_json: shared.AsJson = False,
    floors: Annotated[
        list[str] | None,
        typer.Option("--min-passed", metavar="[SUITE=]COUNT", help="Fail if fewer cases pass."),
    ] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="SEED[-SEED],...", help="The graphs to generate.")
    ] = None,
    oracle: Annotated[
        str | None, typer.Option(metavar="onnxruntime", help="Compare graphs with that too.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write failed graphs and their feeds.")
    ] = None,
    jobs: Annotated[
        int, typer.Option(min=1, max=_MAX_JOBS, help="The cases that run at once.")
    ] = 1,
    inside_onnxruntime: Annotated[
        bool, typer.Option("--inside-onnxruntime", help="Run the provider as onnxruntime's plugin.")
    ] = False,
) -> None:
    """Check a provider against the ONNX specification and epkit's contract."""
    from epkit_tools import conformance

    name, options = shared.parse_provider(provider)
    least = _parse_floors(floors or ())
    with _terminal.progress("Collecting cases"):
        cases = conformance.cases(
            suites=_split(suites),
            operators=_split(operators),
            names=names or (),
            seeds=None if seeds is None else _parse_seeds(seeds),
        )
    if not cases:
        raise UsageError("no case fits these filters")
    if (oracle or save) and not any(case.suite in _GRAPH_SUITES for case in cases):
        raise UsageError("--oracle and --save are for --suite fusion and --suite graphs")
    if save:
        save.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(_terminal.progress(f"Testing {name}", len(cases)))
        runners = [
            stack.enter_context(
                conformance.Runner(
                    name,
                    options,
                    known_failures=known_failures,
                    timeout=timeout,
                    oracle=oracle,
                    inside_onnxruntime=inside_onnxruntime,
                )
            )
            for _ in range(min(jobs, len(cases)))
        ]
        inputs = [name, runners[0].known_failures, *options.values()]
        shared.refuse_to_overwrite(table, inputs)
        report = replace(runners[0].report(()), results=_run(runners, cases, advance))

    if as_json:
        _terminal.print_json(report.to_dict())
    else:
        _show(report, verbose)
    if table:
        with whole_file(table) as file:
            file.write(conformance.operator_table(report).encode())
    for result in report.failures:
        if save and result.case.suite in _GRAPH_SUITES:
            _save(result.case, save, inputs)
    shortfalls = list(_shortfalls(report, least))
    for shortfall in shortfalls:
        _terminal.error(shortfall)
    if report.failures or shortfalls:
        raise typer.Exit(1)


def _run(
    runners: Sequence[Runner], cases: Sequence[Case], advance: Callable[[float], None]
) -> list[Result]:
    idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
    for runner in runners:
        idle.put(runner)

    def run(case: Case) -> Result:
        runner = idle.get()
        try:
            return runner.run(case)
        finally:
            idle.put(runner)
            advance(1)

    if len(runners) == 1:  # Stay on the main thread, so that Ctrl-C acts at once.
        return list(map(run, cases))
    pool = ThreadPoolExecutor(len(runners))
    try:
        return list(pool.map(run, cases))
    finally:
        pool.shutdown(cancel_futures=True)


def _parse_seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in _split([text]):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        listed = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not listed:
            raise UsageError(f"--seeds: expected a seed or a range such as 0-999, not {part!r}")
        if len(seeds) + len(listed) > _MAX_SEEDS:
            raise UsageError(f"--seeds: one run takes at most {_MAX_SEEDS:,} graphs")
        seeds += listed
    return list(dict.fromkeys(seeds))


def _parse_floors(texts: Sequence[str]) -> dict[str, int]:
    floors = {}
    for text in texts:
        match = re.fullmatch(rf"(?:({'|'.join(_SUITE_TITLES)})=)?([0-9]{{1,18}})", text)
        if match is None:
            raise UsageError(
                f"--min-passed: expected a count such as 900 or node=900, not {text!r}"
            )
        floors[match[1] or _ALL] = int(match[2])
    return floors


def _shortfalls(report: Report, floors: Mapping[str, int]) -> Iterator[str]:
    if _ALL not in floors and report.counts["declined"] == len(report.results):
        yield (
            f"{report.provider} declined every case, so nothing was tested; "
            "-v gives its reasons, and --min-passed 0 allows this"
        )
    counts = {**report.counts_by_suite, _ALL: report.counts}
    for suite, floor in floors.items():
        passed = counts[suite]["passed"] if suite in counts else 0
        if passed < floor:
            where = "" if suite == _ALL else f" of the suite {suite}"
            yield f"{passed:,} cases{where} passed, and --min-passed asks for {floor:,}"


def _save(case: Case, folder: Path, inputs: Sequence[str | Path | None]) -> None:
    model = folder / f"{case.name}.onnx"
    feeds = {folder / f"{case.name}.feeds{n}.npz": each for n, each in enumerate(case.examples)}
    for path in (model, *feeds):
        shared.refuse_to_overwrite(path, inputs)
    with whole_file(model) as file:
        file.write(case.model)
    for path, example in feeds.items():
        _outputs.save(path, example.feeds)


def _split(texts: list[str] | None) -> list[str]:
    return [word.strip() for text in texts or () for word in text.split(",")]


def _show(report: Report, verbose: bool) -> None:
    remarkable = [r for r in report.results if r.verdict != "passed" or r.detail]
    listed = remarkable if verbose else report.failures
    for result in listed:
        style = "red" if result.verdict == "failed" else "yellow"
        _terminal.say((result.outcome, style), f" {result.case.name}: {result.explanation}")
    if listed:
        _terminal.say()

    rows = {_SUITE_TITLES[suite]: counts for suite, counts in report.counts_by_suite.items()}
    _terminal.table(
        [
            f"{report.provider} on {report.device}",
            *(f">{v.replace('_', ' ')}" for v in report.counts),
        ],
        (
            [title, *(f"{count:,}" for count in counts.values())]
            for title, counts in {**rows, "all": report.counts}.items()
        ),
    )
    if not report.counts_by_suite.keys().isdisjoint(("node", "shapes")):
        _terminal.say(f"Distinct operators with a case passed: {len(report.operators)}")
    if overruled := sum(result.verdict == "passed" for result in remarkable):
        _terminal.say(f"Graphs on which the oracle is wrong (-v has the evidence): {overruled:,}")
    if report.counts_by_suite.keys() == _SUITE_TITLES.keys() - {"graphs"}:
        _terminal.say("To test random graphs too: --suite graphs")
    if fusions := [result.case.name for result in report.failures if result.case.suite == "fusion"]:
        _terminal.say(f"To rerun {fusions[0]} and save it: -k {fusions[0]} --save DIR")
    if graphs := [result.case.name for result in report.failures if result.case.suite == "graphs"]:
        seed = graphs[0].removeprefix("graph_")
        _terminal.say(f"To rerun {graphs[0]} and save it: --seeds {seed} --save DIR")
