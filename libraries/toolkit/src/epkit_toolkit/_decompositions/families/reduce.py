"""Reductions and running totals. Their axes may be known only at run time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, is_float, product, require
from epkit_toolkit._decompositions.families.normalization import log_sum_of_exps
from epkit_toolkit._decompositions.rules import rewrites

_LONGEST_AXIS = 2**32
"""A running total along an axis of unknown length has enough steps for this many elements."""


class _Reduction:
    """The axes of a node, in the explicit form of the primitives."""

    def __init__(self, x: Tensor, axes: Tensor | None, keepdims: int, noop: int) -> None:
        g = x.builder
        if axes and axes.rank != 1:
            axes = axes.reshape(-1)
        if not axes or not (noop or axes.fixed_size(0)):
            axes = g.positions(0 if noop else x.op("Shape").size(0))
        self.axes, self.keepdims = axes, keepdims

    def __call__(self, kind: str, x: Tensor, *, keep: bool = False) -> Tensor:
        keepdims = int(keep or self.keepdims)
        return x.op(f"Reduce{kind}", self.axes, keepdims=keepdims, noop_with_empty_axes=1)

    def count(self, x: Tensor, dtype: DataType) -> Tensor:
        """Of the elements that make up each result."""
        if self.axes.value.is_constant and x.value.rank is not None:
            sizes = [x.size(axis) for axis in self.axes.contents.tolist()]
        else:
            chosen = x.op("Shape").take(self.axes)
            sizes = [chosen.slice(0, i, i + 1) for i in range(self.axes.fixed_size(0))]
        return x.builder.number(product(sizes), dtype)


_Reduce: TypeAlias = Callable[[Builder, Tensor, _Reduction], Tensor]


def _reduces(*ops: str, widens: bool = True) -> Callable[[_Reduce], None]:
    """`rewrites`, for the operators that share the Reduce family's inputs and attributes."""

    def register(function: _Reduce) -> None:
        @rewrites(*ops, widens=widens)
        def rule(
            g: Builder,
            x: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            return function(g, x, _Reduction(x, axes, keepdims, noop_with_empty_axes))

    return register


def _reversed_order(x: Tensor) -> Tensor:
    """Larger becomes smaller. Unlike Neg, it cannot overflow."""
    return -x if is_float(x.dtype) else ~x if x.dtype is DataType.BOOL else -1 - x


@_reduces("ReduceSum", "ReduceMax", "ReduceMin", widens=False)
def _plain_reduction(g: Builder, x: Tensor, reduce: _Reduction) -> Tensor:
    if g.node.op == "ReduceMin":
        return _reversed_order(reduce("Max", _reversed_order(x)))
    return reduce(g.node.op.removeprefix("Reduce"), x)


@_reduces("ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum")
def _from_sum(g: Builder, x: Tensor, reduce: _Reduction) -> Tensor:
    match g.node.op:
        case "ReduceL1":
            return reduce("Sum", abs(x))
        case "ReduceSumSquare":
            return reduce("Sum", x * x)
        case "ReduceL2":
            return reduce("SumSquare", x).op("Sqrt")
        case "ReduceLogSum":
            return reduce("Sum", x).op("Log")
    x = x.cast(DataType.INT64) if x.dtype in (DataType.INT32, DataType.UINT32) else x
    return reduce("Sum", x) / reduce.count(x, x.dtype)


@_reduces("ReduceLogSumExp")
def _log_sum_exp(g: Builder, x: Tensor, reduce: _Reduction) -> Tensor:
    peak = reduce("Max", x, keep=True)
    rest = log_sum_of_exps(x - peak, lambda terms: reduce("Sum", terms, keep=True))
    y = peak.op("IsInf").where(peak, peak + rest)
    return y if reduce.keepdims else reduce("Sum", y)


@_reduces("ReduceProd")
def _reduce_product(g: Builder, x: Tensor, reduce: _Reduction) -> Tensor:
    require(reduce.axes.fixed_size(0) <= x.rank)
    for index in range(reduce.axes.fixed_size(0)):
        axis = reduce.axes.slice(0, index, index + 1)
        lines, is_reduced = _lines(x, axis)
        products = _running(lines.pad(1, 1, 0, 1), "Mul", _longest(x, axis) + 1).slice(1, -1)
        x = products.op("Reshape", is_reduced.where(1, x.op("Shape")), allowzero=1)
    return x if reduce.keepdims else reduce("Sum", x)


@rewrites("CumSum", "CumProd")
def _cumulative(g: Builder, x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    op = "Add" if g.node.op == "CumSum" else "Mul"
    lines, _ = _lines(x, axis.reshape(1))
    lines = lines.flip(1) if reverse else lines
    lines = _running(_shifted(lines, 1, op) if exclusive else lines, op, _longest(x, axis))
    return (lines.flip(1) if reverse else lines).reshape_like(x)


def _lines(x: Tensor, axis: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as [before, along, after] the axis, and for each of its axes whether it is that one."""
    g = x.builder
    axes, shape = g.positions(x.rank), x.op("Shape")
    place = axes.take(axis)
    parts = [part.where(shape, 1) for part in (axes < place, axes.equals(place), axes > place)]
    sizes = [product([part.slice(0, i, i + 1) for i in range(x.rank)]) for part in parts]
    return x.reshape(*sizes), axes.equals(place)


def _longest(x: Tensor, axis: Tensor) -> int:
    """A bound on the length of the axis."""
    candidates = [axis.contents.item()] if axis.value.is_constant else range(x.rank)
    lengths = [x.known_size(each) for each in candidates]
    return max((_LONGEST_AXIS if length is None else length for length in lengths), default=0)


def _shifted(lines: Tensor, distance: int, op: str) -> Tensor:
    g, length = lines.builder, lines.size(1)
    return lines.pad(1, g.min(length, distance), 0, int(op == "Mul")).slice(1, 0, length)


def _running(lines: Tensor, op: str, longest: int) -> Tensor:
    """Each step doubles the number of elements that a total covers."""
    for step in range(math.ceil(math.log2(max(longest, 1)))):
        lines = lines.op(op, _shifted(lines, 2**step, op))
    return lines


@rewrites("ArgMax", "ArgMin")
def _arg_extreme(
    g: Builder, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    require(x.known_size(axis) != 0)
    x = x.cast(DataType.INT32) if x.dtype in (DataType.INT16, DataType.UINT16) else x
    wins = x.equals(x.reduce(g.node.op.removeprefix("Arg"), axis))
    wins = wins | x.op("IsNaN") if is_float(x.dtype) else wins
    places = x.positions(axis)
    if select_last_index:
        return wins.where(places, 0).reduce("Max", axis, keep=bool(keepdims))
    return wins.where(places, x.size(axis)).reduce("Min", axis, keep=bool(keepdims))
