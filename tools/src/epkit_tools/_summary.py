"""The totals of a trace, for the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from epkit_tools import _terminal
from epkit_tools._terminal import duration

if TYPE_CHECKING:
    from epkit.diagnostics import NodeTotal, Summary, Total

SLOWEST_NODES = 10
_COSTS = (">calls/run", ">time/run", ">share")


def show_summary(summary: Summary, slowest: int = SLOWEST_NODES) -> None:
    if summary.runs:
        runs = "1 run" if summary.runs == 1 else f"{summary.runs} runs"
        _terminal.say((runs, "bold"), f", {duration(summary.seconds / summary.runs)} on average")
        _show_totals("provider", summary.providers, summary)
        _show_totals("operator", summary.operators, summary, with_provider=True)
        _show_nodes(summary.nodes[:slowest], summary)
        _show_totals("copy", summary.copies, summary)
        timed = {total.provider for total in summary.operators}
        if untimed := [total.name for total in summary.providers if total.name not in timed]:
            _terminal.say()
            _terminal.say(f"No kernel was timed on {', '.join(untimed)}.")
    else:
        _terminal.say("No run was recorded.")
    if summary.phases:
        _terminal.say()
        _terminal.table(
            ["loading and compiling", ">calls", ">time"],
            ([phase.name, str(phase.calls), duration(phase.seconds)] for phase in summary.phases),
        )
    if summary.dropped:
        _terminal.warn(f"{summary.dropped} events were dropped, so these totals fall short")


def _show_totals(
    heading: str, totals: Sequence[Total], summary: Summary, *, with_provider: bool = False
) -> None:
    if not totals:
        return
    _terminal.say()
    _terminal.table(
        [heading, *(["provider"] if with_provider else []), *_COSTS],
        (
            [total.name, *([total.provider] if with_provider else []), *_costs(total, summary)]
            for total in totals
        ),
    )


def _show_nodes(totals: Sequence[NodeTotal], summary: Summary) -> None:
    if not totals:
        return
    _terminal.say()
    _terminal.table(
        ["slowest nodes", "operator", "provider", *_COSTS],
        (
            [
                _terminal.first_few(total.nodes),
                _terminal.first_few(total.operators),
                total.provider,
                *_costs(total, summary),
            ]
            for total in totals
        ),
    )


def _costs(total: Total | NodeTotal, summary: Summary) -> list[str]:
    return [
        f"{total.calls / summary.runs:.4g}",
        duration(total.seconds / summary.runs),
        f"{total.seconds / summary.seconds:.1%}" if summary.seconds else "",
    ]
