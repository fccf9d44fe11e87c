"""A placement for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from epkit_tools import _terminal

if TYPE_CHECKING:
    from epkit import Placement

_ROWS = 20
_OPERATORS = 4
_NAMES = 2


def show(title: str, placement: Placement, *, everything: bool) -> None:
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

    _section(
        ["partition", "provider", "precision", ">nodes", "operators"],
        [
            [
                partition.name,
                partition.provider + (" (per shape)" if partition.per_shape else ""),
                ", ".join(sorted({str(nodes[name].precision) for name in partition.nodes})),
                str(len(partition.nodes)),
                _tallied((nodes[name].op for name in partition.nodes), operators),
            ]
            for partition in placement.partitions
        ],
        rows,
    )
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
        ["copy of", "from", "to"],
        [[copy.value, copy.source, copy.target] for copy in placement.copies],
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


def _tallied(ops: Iterable[str], limit: int | None) -> str:
    counts = Counter(ops).most_common()
    return _listed([op if count == 1 else f"{count} {op}" for op, count in counts], limit)


def _listed(items: Sequence[str], limit: int | None) -> str:
    shown = items[:limit]
    return ", ".join(shown) + (", ..." if len(shown) < len(items) else "")
