"""Reductions, running sums and selections along an axis."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from epkit_qnn._axes import MAX_RANK, around, merge, runs_of, to_end, with_size
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.elementwise import absolute, as_type, checked_log, divide, exp, log, sqrt
from epkit_qnn._lowering.movement import as_matrix, pad, take
from epkit_qnn._program import BOOL, FLOAT, INT, Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import inverse_order, normalized_axes, reduced_axes

# QNN sums and sorts integers as float32, which holds them exactly up to here.
_EXACT_IN_FLOAT = 2**24
# This many ones can be summed without overflow.
_MAX_FLOAT16_TERMS = 2**15


def reduce(b: Builder, kind: str, x: Tensor, axes: Collection[int]) -> Tensor:
    """`Reduce<kind>`, with the axes kept."""
    if all(x.shape[axis] == 1 for axis in axes):
        return x
    order = b.layout(x)
    x, axes = b.transpose(x, order), sorted(order.index(axis) for axis in axes)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.rank > MAX_RANK:
        runs = runs_of(range(x.rank), axes.__contains__)
        x = b.reshape(x, merge(x.shape, runs))
        axes = [index for index, run in enumerate(runs) if run[0] in axes]
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    result = b.op(f"Reduce{kind}", [x], kept, axes=axes, keep_dims=True)
    return b.transpose(b.reshape(result, shape), inverse_order(order))


def _exact(b: Builder, x: Tensor, terms: int = 1) -> Tensor:
    """Integers that are small enough for float32 to hold the sum of so many."""
    limit = _EXACT_IN_FLOAT // max(terms, 1)
    return b.guard(x, -limit, limit) if x.dtype == INT else x


def _axes(call: Call) -> list[int]:
    return reduced_axes(call.node, call[0].rank, call.array(1))


def _shaped(b: Builder, call: Call, kept: Tensor, axes: Collection[int]) -> Tensor:
    if call.attribute("keepdims"):
        return kept
    return b.reshape(kept, [size for axis, size in enumerate(kept.shape) if axis not in axes])


@lowers("ReduceSum", constants=(1,))
def _sum(b: Builder, call: Call) -> Tensor:
    x, axes = call[0], _axes(call)
    total = reduce(b, "Sum", _exact(b, x, math.prod(x.shape[axis] for axis in axes)), axes)
    return _shaped(b, call, as_type(b, total, call.dtype), axes)


@lowers("ReduceMean", constants=(1,), floats_only=True, on_codes=True)
def _mean(b: Builder, call: Call) -> Tensor:
    return _shaped(b, call, reduce(b, "Mean", call[0], _axes(call)), _axes(call))


@lowers("ReduceMax", "ReduceMin", constants=(1,))
def _extreme(b: Builder, call: Call) -> Tensor:
    x, axes = call[0], _axes(call)
    numbers = b.cast(x, FLOAT) if x.dtype == BOOL else _exact(b, x)
    extreme = reduce(b, call.node.op.removeprefix("Reduce"), numbers, axes)
    if x.dtype == FLOAT and not b.on_htp:
        # The CPU backend starts from the furthest finite number, and so never gives this one.
        beyond, infinity = ("Greater", -math.inf) if "Max" in call.node.op else ("Less", math.inf)
        others = reduce(b, "Max", b.cast(b.elementwise(beyond, x, infinity), FLOAT), axes)
        extreme = b.select(b.elementwise("Greater", others, 0), extreme, infinity)
    return _shaped(b, call, b.cast(extreme, x.dtype), axes)


@lowers("ReduceProd", constants=(1,), floats_only=True)
def _product(b: Builder, call: Call) -> Tensor:
    """HTP has no such reduction, so halves are multiplied until one element is left."""
    x, axes = call[0], _axes(call)
    require(x.size, "QNN cannot handle a tensor with no elements")
    for axis in sorted(axes):
        while (size := x.shape[axis]) > 1:
            x = pad(b, x, [(0, size % 2 * (each == axis)) for each in range(x.rank)], 1)
            half = x.shape[axis] // 2
            x = b.mul(take(b, x, axis, range(half)), take(b, x, axis, range(half, 2 * half)))
    return _shaped(b, call, x, axes)


def norm(b: Builder, x: Tensor, axes: Collection[int], power: float) -> Tensor:
    """Scaled by the largest element first, since powers soon overflow float16."""
    sizes = absolute(b, x)
    if power == 1:
        return reduce(b, "Sum", sizes, axes)
    largest = b.elementwise("Maximum", reduce(b, "Max", sizes, axes), 1e-4 if b.on_htp else 1e-30)
    ratios = divide(b, sizes, largest)
    if power == 2:
        return b.mul(sqrt(b, reduce(b, "Sum", b.mul(ratios, ratios), axes)), largest)
    total = reduce(b, "Sum", b.elementwise("Power", ratios, power), axes)
    return b.mul(b.elementwise("Power", total, 1 / power), largest)


@lowers("ReduceL1", "ReduceL2", constants=(1,), floats_only=True)
def _norm(b: Builder, call: Call) -> Tensor:
    return _shaped(b, call, norm(b, call[0], _axes(call), int(call.node.op[-1])), _axes(call))


@lowers("ReduceSumSquare", constants=(1,), floats_only=True)
def _sum_square(b: Builder, call: Call) -> Tensor:
    return _shaped(b, call, reduce(b, "Sum", b.mul(call[0], call[0]), _axes(call)), _axes(call))


@lowers("ReduceLogSum", constants=(1,), floats_only=True)
def _log_sum(b: Builder, call: Call) -> Tensor:
    return _shaped(b, call, checked_log(b, reduce(b, "Sum", call[0], _axes(call))), _axes(call))


def log_sum_exp(b: Builder, shifted: Tensor, axes: Collection[int]) -> Tensor:
    """LogSumExp of a tensor whose largest element along the axes is 0."""
    headroom = max(1, math.prod(shifted.shape[axis] for axis in axes) / _MAX_FLOAT16_TERMS)
    total = reduce(b, "Sum", b.scale(exp(b, shifted), 1 / headroom), axes)
    return log(b, total) if headroom == 1 else b.add(log(b, total), math.log(headroom))


@lowers("ReduceLogSumExp", constants=(1,), floats_only=True)
def _log_sum_exp(b: Builder, call: Call) -> Tensor:
    x, axes = call[0], _axes(call)
    largest = reduce(b, "Max", x, axes)
    return _shaped(b, call, b.add(log_sum_exp(b, b.sub(x, largest), axes), largest), axes)


@lowers("CumSum", constants=(1,))
def _running_sum(b: Builder, call: Call) -> Tensor:
    x = call[0]
    require(len(call.numbers(1)) == 1, "it needs exactly one axis")
    (axis,) = normalized_axes(call.numbers(1), x.rank)
    lines = b.reshape(_exact(b, x, x.shape[axis]), around(x.shape, axis))
    exclusive, reverse = bool(call.attribute("exclusive")), bool(call.attribute("reverse"))
    sums = b.op("CumulativeSum", [lines], axis=1, exclusive=exclusive, reverse=reverse)
    return as_type(b, b.reshape(sums, x.shape), call.dtype)


def _position(b: Builder, kind: str, x: Tensor, axis: int) -> Tensor:
    """The index of the first extreme along an axis. The axis is kept, with size 1."""
    order = to_end(x.rank, axis)
    lines = as_matrix(b, b.transpose(x, order), x.rank - 1)
    found = b.op(kind, [lines], (lines.shape[0], 1), INT, axis=1, keep_dims=True)
    return b.reshape(found, with_size(x.shape, axis, 1))


@lowers("ArgMax", "ArgMin")
def _arg_extreme(b: Builder, call: Call) -> Tensor:
    x, kind = _exact(b, call[0]), call.node.op.capitalize()
    axis = call.axis(x.rank)
    if not call.attribute("select_last_index"):
        return _shaped(b, call, _position(b, kind, x, axis), [axis])
    last = x.shape[axis] - 1
    from_end = _position(b, kind, take(b, x, axis, range(last, -1, -1)), axis)
    return _shaped(b, call, b.sub(last, from_end), [axis])


@lowers("Hardmax", floats_only=True, since=13)
def _hardmax(b: Builder, call: Call) -> Tensor:
    x, axis = call[0], call.axis(call[0].rank)
    size = x.shape[axis]
    indices = b.constant(np.arange(size, dtype=INT).reshape(with_size((1,) * x.rank, axis, size)))
    return b.cast(b.elementwise("Equal", _position(b, "Argmax", x, axis), indices), FLOAT)


@lowers("TopK", constants=(1,), floats_only=True)
def _top_k(b: Builder, call: Call) -> Sequence[Tensor]:
    x, axis = call[0], call.axis(call[0].rank, -1)
    count, order = call.shape[axis], to_end(x.rank, axis)
    sign = 1 if call.attribute("largest", 1) else -1
    moved = b.transpose(b.scale(x, sign), order)
    lines = as_matrix(b, moved, x.rank - 1)
    results = [Tensor((lines.shape[0], count), dtype) for dtype in (FLOAT, INT)]
    values, indices = (
        b.transpose(b.reshape(result, (*moved.shape[:-1], count)), inverse_order(order))
        for result in b.emit("TopK", [lines], results, k=count)
    )
    return b.scale(values, sign), indices
