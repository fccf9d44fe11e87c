"""Comparing two sessions of one model, and finding the first node whose results differ."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import epkit
from epkit.sdk import Array
from epkit_tools._outputs import type_of
from epkit_tools.conformance._comparison import TOLERANCES, is_inexact


@dataclass(frozen=True)
class Difference:
    """How far a value is from the trusted one. Infinite if they cannot even be compared."""

    value: str
    relative_error: float
    largest_error: float
    tolerance: float
    note: str = ""

    @property
    def agrees(self) -> bool:
        return self.relative_error <= self.tolerance


@dataclass(frozen=True)
class Step:
    """One of the model's own nodes, even if a provider ran it as an expanded function."""

    name: str
    op: str
    provider: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Divergence:
    """The first node whose result is wrong.

    `when_fused` says that the error disappears when the values before the node are fetched too,
    which stops the provider from fusing them.
    """

    step: Step
    difference: Difference
    when_fused: bool


@dataclass(frozen=True)
class Comparison:
    """`tolerance` is a relative L2 error. By default it follows from the precision and the type."""

    tested: epkit.InferenceSession
    trusted: epkit.InferenceSession
    feeds: Mapping[str, Array]
    tolerance: float | None = None

    def differences(self, names: Sequence[str]) -> list[Difference]:
        actual, expected = self.tested.run(names, self.feeds), self.trusted.run(names, self.feeds)
        precisions = {node.precision for node in self.tested.placement.nodes}
        return [
            self._difference(*each, precisions)
            for each in zip(names, actual, expected, strict=True)
        ]

    def first_divergence(self, wrong: Difference) -> Divergence | None:
        """Search the nodes that lead to a wrong output. `None` if no node computes it."""
        every = _steps(self.tested.placement, self.trusted.placement, wrong.value)
        steps = _leading_to([wrong.value], every)
        if not steps:
            return None
        # Fetching inner values can break up what a provider takes only as a group.
        with warnings.catch_warnings(action="ignore", category=epkit.FallbackWarning):
            by_value = {name: step for step in steps for name in step.outputs}
            if found := self._first_wrong(list(by_value)):
                return Divergence(by_value[found.value], found, when_fused=False)
            return self._bisect(steps, wrong)

    def _bisect(self, steps: list[Step], wrong: Difference) -> Divergence:
        """Fetch one node's outputs at a time, so that the nodes before it are fused as usual."""
        *suspects, culprit = steps
        while suspects:
            middle = suspects[len(suspects) // 2]
            leading = _leading_to(middle.outputs, suspects)
            if found := self._first_wrong(middle.outputs):
                suspects, culprit, wrong = leading[:-1], middle, found
            else:
                cleared = set(leading)
                suspects = [step for step in suspects if step not in cleared]
        return Divergence(culprit, wrong, when_fused=True)

    def _first_wrong(self, names: Sequence[str]) -> Difference | None:
        return next((each for each in self.differences(names) if not each.agrees), None)

    def _difference(
        self, name: str, actual: Any, expected: Any, precisions: set[Any]
    ) -> Difference:
        if (layout := _layout(actual)) != (expected_layout := _layout(expected)):
            note = f"expected {type_of(expected)}, got {type_of(actual)}"
            if layout[0] == expected_layout[0]:
                note = "its items differ in type, shape or keys"
            return Difference(name, math.inf, math.inf, 0, note)
        pairs = list(zip(_arrays(actual), _arrays(expected), strict=True))
        errors = [_errors(*pair) for pair in pairs]
        relative, largest = map(max, zip((0.0, 0.0), *errors, strict=True))
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = max((_tolerance(array, precisions) for _, array in pairs), default=0)
        note = "NaNs, infinities or strings differ" if largest == math.inf else ""
        return Difference(name, relative, largest, tolerance, note)


def _tolerance(array: Array, precisions: set[Any]) -> float:
    quantized = "int" in array.dtype.name and array.itemsize <= 2
    if not (is_inexact(array) or quantized):
        return 0
    rows = {"model", array.dtype.name, *precisions}
    return max(tolerance.relative for row, tolerance in TOLERANCES.items() if row in rows)


def _layout(value: Any) -> tuple[str, object]:
    if isinstance(value, list):
        return type_of(value), [_layout(item) for item in value]
    return type_of(value), set(value) if isinstance(value, dict) else None


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [] if value is None else [value]


def _errors(actual: Array, expected: Array) -> tuple[float, float]:
    """The relative L2 error, and the largest of any element."""
    if expected.dtype.kind in "OU":
        return (0, 0) if np.array_equal(actual, expected) else (math.inf, math.inf)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf, math.inf
    errors = np.abs(actual[finite] - expected[finite])
    if not errors.any():
        return 0, 0
    return float(np.linalg.norm(errors) / (np.linalg.norm(expected[finite]) or 1)), float(
        errors.max()
    )


def _steps(tested: epkit.Placement, trusted: epkit.Placement, output: str) -> list[Step]:
    """The model's nodes in execution order, each with those of its outputs that are used."""
    groups: dict[str, list[epkit.PlacedNode]] = {}
    for node in tested.nodes:
        if node.parent is None:
            # The nodes of an expanded function are ordered by the last of them.
            groups[node.origin or node.name] = [*groups.pop(node.origin or node.name, ()), node]
    inputs = {
        name: {value for node in nodes for value in node.inputs}
        - {value for node in nodes for value in node.outputs}
        for name, nodes in groups.items()
    }
    read = {output}.union(*inputs.values())
    operators = {node.name: node.op for node in (*trusted.nodes, *tested.nodes)}
    return [
        Step(
            name,
            operators.get(name, "an expanded function"),
            nodes[-1].provider or "core",
            tuple(inputs[name]),
            tuple(value for node in nodes for value in node.outputs if value in read),
        )
        for name, nodes in groups.items()
    ]


def _leading_to(values: Iterable[str], steps: Sequence[Step]) -> list[Step]:
    needed, leading = set(values), []
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            needed.update(step.inputs)
            leading.append(step)
    return leading[::-1]
