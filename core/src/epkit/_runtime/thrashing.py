"""Noticing that a session spends its time on compiling for new shapes."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from epkit._runtime.memory import type_and_shape
from epkit._runtime.signature import Request, Signature
from epkit._warnings import warn_user
from epkit.errors import ThrashingWarning
from epkit.sdk import TensorType
from epkit_graph.support.concurrency import Lock

_EVICTIONS = 8
_WITHIN_RUNS = 100
"""So many plans of one partition evicted within so many runs are thrashing."""
_GROWING_RUNS = 8
"""So many compiling runs in a row, with a dimension one longer in each, are a decoder."""
_REMEMBERED_RUNS = 1024


class NewPlan(NamedTuple):
    """A run has made a plan for a partition, and perhaps evicted another to make room."""

    partition: str
    has_evicted: bool


class _UnnamedAxis(NamedTuple):
    feed: str
    axis: int


_Dimension: TypeAlias = str | _UnnamedAxis


class _CompilingRun(NamedTuple):
    number: int
    sizes: Mapping[_Dimension, int]
    evictions: Counter[str]


class ThrashingWatch:
    """Gives at most one `ThrashingWarning`."""

    def __init__(self, capacity: int, bucketed: Collection[str]) -> None:
        self._capacity = capacity
        self._bucketed = set(bucketed)
        self._numbers = itertools.count()
        self._runs: deque[_CompilingRun] = deque(maxlen=_REMEMBERED_RUNS)
        self._has_warned = False
        self._lock = Lock()

    def note(self, made: Sequence[NewPlan], signature: Signature, request: Request) -> None:
        """Call this after each run that has used a per-shape partition."""
        number = next(self._numbers)
        if not made:
            return
        evictions = Counter(each.partition for each in made if each.has_evicted)
        with self._lock:
            if self._has_warned:
                return
            self._runs.append(_CompilingRun(number, _sizes(signature, request), evictions))
            message = self._growing(made[0].partition) or self._evicting(number)
            self._has_warned = message is not None
        if message is not None:
            warn_user(message, ThrashingWarning)

    def _growing(self, partition: str) -> str | None:
        runs = list(self._runs)[-_GROWING_RUNS:]
        if len(runs) < _GROWING_RUNS or runs[-1].number - runs[0].number >= _GROWING_RUNS:
            return None
        steps = runs[1:]  # The first may be the prompt.
        growing = [
            name
            for name, first in steps[0].sizes.items()
            if name not in self._bucketed
            and all(run.sizes.get(name) == size for size, run in enumerate(steps, first))
        ]
        if not growing:
            return None
        return (
            f"{partition} was compiled again in each of the last {len(runs)} runs, because "
            f"{_listed(growing)} grew by one, as in a decoder. Remedy: {_buckets(growing)}."
        )

    def _evicting(self, now: int) -> str | None:
        recent = [run for run in self._runs if now - run.number < _WITHIN_RUNS]
        evictions = sum((run.evictions for run in recent), Counter[str]())
        if max(evictions.values(), default=0) < _EVICTIONS:
            return None
        ((partition, count),) = evictions.most_common(1)
        last = recent[-1].sizes
        varying = [name for name in last if any(r.sizes.get(name) != last[name] for r in recent)]
        met = Counter(tuple(run.sizes.items()) for run in self._runs)
        remedies = []
        if unbucketed := [name for name in varying if name not in self._bucketed]:
            remedies.append(_buckets(unbucketed))
        if not unbucketed or met[tuple(last.items())] > 1:
            enough = f" to {len(met)}" if len(met) > self._capacity else ""
            remedies.append(f"raise SessionOptions.max_specializations{enough}")
        cause = _listed(varying) or "the values or inner shapes that it is compiled for"
        return (
            f"{partition} keeps {self._capacity} plans, and has just had to replace {count} of "
            f"them, because {cause} changed between runs. Remedy: {', or '.join(remedies)}."
        )


def _sizes(signature: Signature, request: Request) -> dict[_Dimension, int]:
    sizes: dict[_Dimension, int] = {}
    for name, feed in signature.feeds_of(request).items():
        declared, found = signature.inputs[name].type, type_and_shape(feed)
        dims = declared.shape if isinstance(declared, TensorType) else None
        for axis, size in enumerate(found[1] if found else ()):
            dim = dims[axis] if dims else None
            sizes.setdefault(dim if isinstance(dim, str) else _UnnamedAxis(name, axis), size)
    return sizes


def _listed(dimensions: Sequence[_Dimension]) -> str:
    names = [
        repr(each) if isinstance(each, str) else f"axis {each.axis} of {each.feed!r}"
        for each in dimensions
    ]
    return " and ".join(names[:3]) + (" and others" if len(names) > 3 else "")


def _buckets(dimensions: Sequence[_Dimension]) -> str:
    named = [each for each in dimensions if isinstance(each, str) and "+" not in each]
    if not named:
        return "pad the feeds to a few sizes, or name the dimension and give it buckets"
    if len(named) > 1:
        return (
            "have the feeds padded, with SessionOptions.add_dimension_buckets or --bucket for "
            "each of those that is not a sum of others"
        )
    return (
        f"have the feeds padded, with SessionOptions.add_dimension_buckets({named[0]!r}, sizes) "
        "or --bucket"
    )
