"""A placement for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from epkit_tools import _terminal

if TYPE_CHECKING:
    from epkit import PlacedNode, Placement
    from epkit_tools._explain.report import Report

_ROWS = 20
_OPERATORS = 4
_NAMES = 2


def show(report: Report, *, everything: bool) -> None:
    title, placement = report.title, report.placement
    rows, operators, names = (None, None, None) if everything else (_ROWS, _OPERATORS, _NAMES)
    nodes = {node.name: node for node in placement.nodes}
    left = {*placement.blocked, *(name for each in placement.obstacles for name in each.nodes)}
    shares = ", ".join(f"{count} on {name}" for name, count in placement.counts.items())
    _terminal.say((title, "bold"), f": nodes: {shares or 'none'}")

    _show_obstacles(placement, names)
    if placement.fallbacks:
        _terminal.say()
        for fallback in placement.fallbacks:
            _terminal.say(("fallback: ", "yellow"), str(fallback))
    for caveat in placement.caveats:
        _terminal.say()
        _terminal.say(("caveat: ", "yellow"), caveat)
    for fragmentation in report.fragmentation():
        _terminal.say()
        _terminal.say(("fragmented: ", "yellow"), str(fragmentation))

    _section(
        ["partition", "provider", "precision", ">nodes", "operators"],
        [
            [
                partition.name,
                partition.provider + (" (per shape)" if partition.per_shape else ""),
                ", ".join(sorted({str(nodes[name].precision) for name in partition.nodes})),
                str(len(partition.nodes)),
                _operators([nodes[name] for name in partition.nodes], operators),
            ]
            for partition in placement.partitions
        ],
        rows,
    )
    _section(
        ["within", "runs on", ">nodes", "operators"], _backend_rows(placement, operators), rows
    )
    _section(["reduced by", "to", ">nodes", "operators"], _reduced_rows(placement, operators), rows)
    _section(
        ["driven by core", "operator"],
        [
            [node.name, node.op]
            for node in placement.nodes
            if node.provider is None and node.name not in left
        ],
        rows,
    )
    _section(
        ["copy of", "from", "to", ">size"],
        [[each.value, each.source, each.target, report.size_of(each)] for each in placement.copies],
        rows,
    )
    _section(["measured alone", ">time", "against", ">time", "it is"], report.timing_rows(), rows)
    _section(
        ["moved from", "nodes", "because"],
        [[move.source, _listed(move.nodes, names), move.reason] for move in placement.moves],
        rows,
    )
    _section(
        ["dropped claim of", "nodes", "because"],
        [
            [each.provider, _listed(each.nodes, names), each.reason]
            for each in placement.dropped_claims
        ],
        rows,
    )
    _section(
        ["refused by", ">nodes", "reason", "such as" if names else "names"],
        [
            [group.provider, str(len(group.nodes)), group.reason, _listed(group.nodes, names)]
            for group in placement.refusals
            if not left.issuperset(group.nodes)
        ],
        rows,
    )
    if not placement.copies:
        _terminal.say()
        _terminal.say("No copies between devices.")
    if report.timings is not None and not report.timings:
        _terminal.say("Nothing was measured: no partition has a provider after its own.")


def _backend_rows(placement: Placement, operators: int | None) -> list[list[str]]:
    """For providers that wrap another runtime, what each of its backends has."""
    wrappers = {node.provider for node in placement.nodes if node.runs_on}
    groups: dict[tuple[str, str], list[PlacedNode]] = {}
    for node in placement.nodes:
        if node.provider is not None and node.provider in wrappers:
            groups.setdefault((node.provider, node.runs_on or "(merged away)"), []).append(node)
    return _group_rows(groups, operators)


def _reduced_rows(placement: Placement, operators: int | None) -> list[list[str]]:
    """For providers that keep the model's precision in some nodes, what the others are."""
    exact = {node.provider for node in placement.nodes if node.precision == "model"}
    groups: dict[tuple[str, str], list[PlacedNode]] = {}
    for node in placement.nodes:
        if node.provider in exact and node.precision != "model":
            groups.setdefault((str(node.provider), str(node.precision)), []).append(node)
    return _group_rows(groups, operators)


def _group_rows(
    groups: dict[tuple[str, str], list[PlacedNode]], operators: int | None
) -> list[list[str]]:
    return [[*key, str(len(nodes)), _operators(nodes, operators)] for key, nodes in groups.items()]


def _show_obstacles(placement: Placement, names: int | None) -> None:
    for obstacle in placement.obstacles:
        _terminal.say()
        _terminal.say(("cannot run: ", "bold red"), obstacle.cause)
        _terminal.say(f"  nodes ({len(obstacle.nodes)}): {_listed(obstacle.nodes, names)}")
        _terminal.say(f"  remedy: {obstacle.remedy}")
    if blocked := placement.blocked:
        _terminal.say()
        _terminal.say(f"Later nodes that cannot be judged until then: {len(blocked)}")


def _section(columns: Sequence[str], rows: Sequence[Sequence[str]], limit: int | None) -> None:
    if not rows:
        return
    _terminal.say()
    _terminal.table(columns, rows[:limit])
    if limit is not None and len(rows) > limit:
        _terminal.say((f"and {len(rows) - limit} more; --all lists them", "dim"))


def _operators(nodes: Sequence[PlacedNode], limit: int | None) -> str:
    counts = Counter(node.op for node in nodes if not node.on_host).most_common()
    listed = _listed([op if count == 1 else f"{count} {op}" for op, count in counts], limit)
    on_host = sum(node.on_host for node in nodes)
    return f"{listed} (and {on_host} for shapes, on the host)".lstrip() if on_host else listed


def _listed(items: Sequence[str], limit: int | None) -> str:
    shown = items[:limit]
    return ", ".join(shown) + (", ..." if len(shown) < len(items) else "")
