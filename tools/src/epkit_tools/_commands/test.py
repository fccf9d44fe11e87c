"""`epkit test`."""

# ruff: noqa: PT028 - `test` is a command here

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from epkit_toolkit import whole_file
from epkit_tools import _arguments as shared, _terminal
from epkit_tools._errors import UsageError

if TYPE_CHECKING:
    from epkit_tools.conformance import Report

_SUITE_TITLES = {
    "node": "onnx node cases",
    "expanded": "their _expanded twins",
    "shapes": "generated shapes",
    "model": "small models",
    "contract": "contract",
}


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
) -> None:
    """Check a provider against the ONNX specification and epkit's contract."""
    from epkit_tools import conformance

    name, options = shared.parse_provider(provider)
    with _terminal.progress("Collecting cases"):
        cases = conformance.cases(
            suites=_split(suites), operators=_split(operators), names=names or ()
        )
    if not cases:
        raise UsageError("no case fits these filters")
    with (
        conformance.Runner(name, options, known_failures=known_failures, timeout=timeout) as runner,
        _terminal.progress(f"Testing {name}", len(cases)) as advance,
    ):
        shared.refuse_to_overwrite(table, [name, runner.known_failures, *options.values()])
        for case in cases:
            runner.run(case)
            advance(1)
        report = runner.report(cases)

    if as_json:
        _terminal.print_json(report.to_dict())
    else:
        _show(report, verbose)
    if table:
        with whole_file(table) as file:
            file.write(conformance.operator_table(report).encode())
    if report.failures:
        raise typer.Exit(1)


def _split(texts: list[str] | None) -> list[str]:
    return [word.strip() for text in texts or () for word in text.split(",")]


def _show(report: Report, verbose: bool) -> None:
    listed = [r for r in report.results if r.verdict != "passed"] if verbose else report.failures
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
    _terminal.say(f"Distinct operators with a case passed: {len(report.operators)}")
