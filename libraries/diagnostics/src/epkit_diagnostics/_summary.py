"""Adding up a trace's time by provider, operator, node, copy and phase."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from epkit.errors import ProfileError
from epkit_diagnostics._trace_format import DROPPED_NAME, TraceEvent
from epkit_graph.support.frozen import frozen

_KERNEL_SUFFIX = "_kernel_time"


@frozen()
class Total:
    """The time spent on one thing. `provider` is empty where none applies."""

    name: str
    provider: str
    calls: int
    seconds: float


@frozen()
class NodeTotal:
    """The time spent on one of the model's own nodes, or on several that a kernel fuses.

    Attributes:
        operators: Those of its kernels. A function or a decomposed node may have many.
        calls: Of all those kernels together.
    """

    nodes: tuple[str, ...]
    operators: tuple[str, ...]
    provider: str
    calls: int
    seconds: float


@frozen(kw_only=True)
class Summary:
    """Totals over a trace. Phases are in order of completion; the rest are longest first.

    Attributes:
        seconds: The time of all `runs` together.
        providers: Time inside partitions; where a trace has none, inside kernels.
        operators: Time inside kernels. Fused nodes count as one operator, such as `Conv+Relu`.
        nodes: The same time, by the names of the model's own nodes.
        dropped: How many events the trace lost. They are missing from the totals.
    """

    runs: int
    seconds: float
    providers: tuple[Total, ...]
    operators: tuple[Total, ...]
    copies: tuple[Total, ...]
    phases: tuple[Total, ...]
    dropped: int
    nodes: tuple[NodeTotal, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class _Totals:
    def __init__(self) -> None:
        self._calls: Counter[tuple[str, str]] = Counter()
        self._nanoseconds: Counter[tuple[str, str]] = Counter()

    def add(self, name: str, provider: str, nanoseconds: int) -> None:
        self._calls[name, provider] += 1
        self._nanoseconds[name, provider] += nanoseconds

    def in_order(self) -> tuple[Total, ...]:
        return tuple(
            Total(*key, calls, self._nanoseconds[key] / 1e9) for key, calls in self._calls.items()
        )

    def longest_first(self) -> tuple[Total, ...]:
        return tuple(sorted(self.in_order(), key=lambda total: -total.seconds))


def _by_node(kernels: Iterable[NodeTotal]) -> tuple[NodeTotal, ...]:
    """Add each kernel to the largest one that computes all of its nodes too."""
    totals: list[NodeTotal] = []
    row_of_node: dict[tuple[str, str], int] = {}
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.nodes)):
        keys = [(kernel.provider, node) for node in kernel.nodes]
        row = row_of_node.get(keys[0])
        if row is None or not set(kernel.nodes) <= set(totals[row].nodes):
            row_of_node.update((key, len(totals)) for key in keys if key not in row_of_node)
            totals.append(kernel)
            continue
        total = totals[row]
        totals[row] = dataclasses.replace(
            total,
            operators=tuple(dict.fromkeys(total.operators + kernel.operators)),
            calls=total.calls + kernel.calls,
            seconds=total.seconds + kernel.seconds,
        )
    return tuple(sorted(totals, key=lambda total: -total.seconds))


def summarize(events: Iterable[TraceEvent], *, skip_runs: int = 0) -> Summary:
    """Add up a trace of epkit's or onnxruntime's, leaving out the first `skip_runs` runs."""
    partitions, kernels, operators, copies, phases = (_Totals() for _ in range(5))
    by_nodes: defaultdict[tuple[str, ...], _Totals] = defaultdict(_Totals)
    runs = run_nanoseconds = dropped = 0
    skipped: set[int] = set()  # A provider may report a run's kernels after later runs.
    for event in events:
        arguments = event.get("args", {})
        category, name = event.get("cat"), str(event.get("name"))
        if category == "Trace" and name == DROPPED_NAME:
            dropped += _number(arguments, "count")
        if event.get("ph") != "X":
            continue
        nanoseconds = _number(arguments, "duration_ns") or 1000 * _number(event, "dur")
        provider = str(arguments.get("provider", ""))
        if category == "Session" and name == "model_run":
            if skip_runs > 0:
                skip_runs -= 1
                skipped.add(_number(arguments, "run_id"))
            else:
                runs += 1
                run_nanoseconds += nanoseconds
        elif category == "Session":
            if name != "SequentialExecutor::Execute":  # onnxruntime's second name for a run
                phases.add(name, "", nanoseconds)
        elif skip_runs > 0 or ("run_id" in arguments and _number(arguments, "run_id") in skipped):
            continue
        elif category == "Partition":
            partitions.add(provider, provider, nanoseconds)
        elif category == "Copy":
            copies.add(name, "", nanoseconds)
        elif category == "Node" and name.endswith(_KERNEL_SUFFIX):
            operator = str(arguments.get("op_name", name))
            kernels.add(provider, provider, nanoseconds)
            operators.add(operator, provider, nanoseconds)
            by_nodes[_nodes_of(name, arguments)].add(operator, provider, nanoseconds)
    return Summary(
        runs=runs,
        seconds=run_nanoseconds / 1e9,
        providers=partitions.longest_first() or kernels.longest_first(),
        operators=operators.longest_first(),
        copies=copies.longest_first(),
        phases=phases.in_order(),
        dropped=dropped,
        nodes=_by_node(
            NodeTotal(nodes, (total.name,), total.provider, total.calls, total.seconds)
            for nodes, totals in by_nodes.items()
            for total in totals.in_order()
        ),
    )


def _nodes_of(name: str, arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """onnxruntime's events name their one node only in their own name."""
    nodes = arguments.get("nodes") or [name.removesuffix(_KERNEL_SUFFIX)]
    if not isinstance(nodes, list):
        raise ProfileError(f"The trace is damaged: an event's 'nodes' is {str(nodes)[:40]!r}.")
    return tuple(map(str, nodes))


def _number(fields: Mapping[str, Any], name: str) -> int:
    value = fields.get(name, 0)
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise ProfileError(f"The trace is damaged: an event's {name!r} is {str(value)[:40]!r}.")
    return int(value)
