"""Finding a plan that fits a run, and choosing which sizes a new one leaves open.

A run's signature is a flat tuple of all that a trace may depend on. The first trace takes every
entry as fixed. When a later run fits no plan, the sizes that have been seen to change become
symbols, and those that have always been equal share one.
"""

from __future__ import annotations

import contextlib
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from epkit.sdk import reraise_interruption
from epkit_cuda._log import logger
from epkit_cuda._plan import Plan
from epkit_cuda._tracing.symbols import Tape

Signature: TypeAlias = tuple[Any, ...]
"""Its entries are hashable, and only those that are ints can become symbols."""

Trace: TypeAlias = Callable[[Signature, Tape], Callable[[], Plan]]
"""Traces for a signature that has the tape's symbols in it. What it gives makes the plan."""

_MAX_PLANS = 128
_MAX_SIGNATURES = 128


class Fit(NamedTuple):
    plan: Plan
    numbers: Sequence[int]


class _Pattern:
    """The signatures that differ from one only in some groups of equal entries."""

    def __init__(self, signature: Signature, groups: Sequence[Sequence[int]]) -> None:
        self._firsts = [group[0] for group in groups]
        self._signature = signature
        sources = list(range(len(signature)))
        for variable, group in enumerate(groups, len(signature)):
            for position in group:
                sources[position] = variable
        self._pick = operator.itemgetter(*sources)
        self.tape = Tape([signature[position] for position in self._firsts])

    def filled(self, variables: Sequence[int]) -> Signature:
        return self._pick((*self._signature, *variables)) if variables else self._signature

    def numbers_for(self, signature: Signature) -> list[int] | None:
        """What the tape gives for this signature, if both the pattern and the tape allow it."""
        if len(signature) != len(self._signature):
            return None
        variables = [signature[position] for position in self._firsts]
        if not all(type(each) is int for each in variables) or self.filled(variables) != signature:
            return None
        return self.tape.replay(variables)


class _History:
    """The signatures that have been traced, as far as they tell which entries change together."""

    def __init__(self) -> None:
        self._first: Signature = ()
        self._labels: list[int] = []  # Entries have one label if they have always been equal.
        self._changed: set[int] = set()

    def groups_after(self, signature: Signature) -> list[list[int]]:
        if len(signature) != len(self._first):
            self._first, self._labels, self._changed = signature, [0] * len(signature), set()
        labels: dict[Hashable, int] = {}
        groups: dict[int, list[int]] = {}
        for position, entry in enumerate(signature):
            key = (self._labels[position], entry)
            label = self._labels[position] = labels.setdefault(key, len(labels))
            if entry != self._first[position]:
                self._changed.add(position)
            if position in self._changed and type(entry) is int:
                groups.setdefault(label, []).append(position)
        return list(groups.values())


class PlanCache:
    def __init__(self) -> None:
        self._recent: OrderedDict[Signature, Fit] = OrderedDict()
        self._plans: tuple[tuple[_Pattern, Plan], ...] = ()  # The last one used comes first.
        self._history = _History()
        self._tracing = threading.Lock()
        self._has_warned = False

    def fit(self, signature: Signature, trace: Trace) -> Fit:
        fit = self._recent.get(signature)
        if fit is None:
            fit = self._find(signature) or self._add(signature, trace)
            self._recent[signature] = fit
            if len(self._recent) > _MAX_SIGNATURES:
                with contextlib.suppress(KeyError):  # Another thread has just emptied it.
                    self._recent.popitem(last=False)
        return fit

    def _find(self, signature: Signature) -> Fit | None:
        plans = self._plans
        for index, (pattern, plan) in enumerate(plans):
            if (numbers := pattern.numbers_for(signature)) is not None:
                if index and self._tracing.acquire(blocking=False):
                    others = (each for each in self._plans if each[1] is not plan)
                    self._plans = ((pattern, plan), *others)
                    self._tracing.release()
                return Fit(plan, numbers)
        return None

    def _add(self, signature: Signature, trace: Trace) -> Fit:
        with self._tracing:
            if fit := self._find(signature):  # Another thread has made it meanwhile.
                return fit
            groups = self._history.groups_after(signature)
            logger.info("tracing, with %d sizes left open", len(groups))
            pattern, make_plan = self._trace(signature, groups, trace)
            plan = make_plan()
            self._plans = ((pattern, plan), *self._plans[: _MAX_PLANS - 1])
            return Fit(plan, pattern.tape.traced)

    def _trace(
        self, signature: Signature, groups: Sequence[Sequence[int]], trace: Trace
    ) -> tuple[_Pattern, Callable[[], Plan]]:
        """A trace with symbols that fails is redone with ints, which also gives a plain message."""
        pattern = _Pattern(signature, groups)
        try:
            return pattern, trace(pattern.filled(pattern.tape.variables), pattern.tape)
        except Exception as error:
            reraise_interruption()
            if not groups:
                raise
            obstacle = repr(error)
        traced = self._trace(signature, (), trace)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("a partition has to be traced again for each shape: %s", obstacle)
        return traced
