"""Adding up a trace's time by provider, operator, copy and phase."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from epkit.errors import ProfileError
from epkit_diagnostics._trace_format import DROPPED_NAME, TraceEvent
from epkit_graph.support.frozen import frozen


@frozen()
class Total:
    """The time spent on one thing. `provider` is empty where none applies."""

    name: str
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
        dropped: How many events the trace lost. They are missing from the totals.
    """

    runs: int
    seconds: float
    providers: tuple[Total, ...]
    operators: tuple[Total, ...]
    copies: tuple[Total, ...]
    phases: tuple[Total, ...]
    dropped: int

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


def summarize(events: Iterable[TraceEvent], *, skip_runs: int = 0) -> Summary:
    """Add up a trace of epkit's or onnxruntime's, leaving out the first `skip_runs` runs."""
    partitions, kernels, operators, copies, phases = (_Totals() for _ in range(5))
    runs = run_nanoseconds = dropped = 0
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
            else:
                runs += 1
                run_nanoseconds += nanoseconds
        elif category == "Session":
            if name != "SequentialExecutor::Execute":  # onnxruntime's second name for a run
                phases.add(name, "", nanoseconds)
        elif skip_runs > 0:
            continue
        elif category == "Partition":
            partitions.add(provider, provider, nanoseconds)
        elif category == "Copy":
            copies.add(name, "", nanoseconds)
        elif category == "Node" and name.endswith("_kernel_time"):
            kernels.add(provider, provider, nanoseconds)
            operators.add(str(arguments.get("op_name", name)), provider, nanoseconds)
    return Summary(
        runs=runs,
        seconds=run_nanoseconds / 1e9,
        providers=partitions.longest_first() or kernels.longest_first(),
        operators=operators.longest_first(),
        copies=copies.longest_first(),
        phases=phases.in_order(),
        dropped=dropped,
    )


def _number(fields: Mapping[str, Any], name: str) -> int:
    value = fields.get(name, 0)
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise ProfileError(f"The trace is damaged: an event's {name!r} is {str(value)[:40]!r}.")
    return int(value)
