"""Reductions, searches and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import C_TYPES, FLOATS, WARP_SIZE, Fold, Search, wide
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.symbols import larger, smaller
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect, merge_axes, round_up
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import inverse_order, normalized_axes, reduced_axes

_REALS = (*FLOATS, DataType.DOUBLE)
_LONG_LINE = 1 << 14

# What is done to each element, the fold, and what is done to the result.
_REDUCTIONS: dict[str, tuple[str | None, Fold, str | None]] = {
    "ReduceL1": ("absolute({0})", "Sum", None),
    "ReduceMax": (None, "Max", None),
    "ReduceMean": (None, "Mean", None),
    "ReduceMin": (None, "Min", None),
    "ReduceProd": (None, "Product", None),
    "ReduceSum": (None, "Sum", None),
    "ReduceSumSquare": ("{0} * {0}", "Sum", None),
}
_REAL_REDUCTIONS: dict[str, tuple[str | None, Fold, str | None]] = {
    "ReduceL2": ("{0} * {0}", "Sum", "sqrt({0})"),
    "ReduceLogSum": (None, "Sum", "log({0})"),
}
_SEARCHES: dict[str, tuple[Search, Search]] = {
    "ArgMax": ("FirstMax", "LastMax"),
    "ArgMin": ("FirstMin", "LastMin"),
}


def reduce(
    tracer: Tracer,
    operation: Fold | Search,
    x: Term,
    axes: Sequence[int],
    dtype: DataType | None = None,
) -> Tensor:
    """The reduced axes stay, with size 1. The result has the type `dtype`, or that of `x`."""
    dtype = dtype or x.dtype
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    count, length = math.prod(shape), math.prod(x.shape[axis] for axis in axes)
    if count == 0 or length == 0:
        return tracer.full(_neutral(operation, dtype) if count else 0, dtype, shape)

    tensor = tracer.realize(x)
    kept = [axis for axis in tensor.order if axis not in axes]
    order = (*kept, *(axis for axis in tensor.order if axis in axes))
    lines = _as_lines(tracer, tensor.transposed(*order), len(kept))

    # A few long lines would leave most of the GPU idle, so their pieces are reduced first.
    pieces = math.gcd(length, 256) if length >= _LONG_LINE else 1
    divisible = dtype is not DataType.INT64 and (operation != "Mean" or dtype in _REALS)
    if pieces > 1 and count < tracer.multiprocessors and divisible:
        split = tracer.shaped(lines, (count, pieces, length // pieces))
        partial = _reduce_lines(tracer, operation, split, wide(x.dtype))
        lines = tracer.shaped(partial, (1, count, pieces))
    result = _reduce_lines(tracer, operation, lines, dtype)
    arranged = tracer.shaped(result, [shape[axis] for axis in order])
    return arranged.transposed(*inverse_order(order))


def _as_lines(tracer: Tracer, tensor: Tensor, kept: int) -> Tensor:
    """A view or copy with three axes. The last merges all the axes after the first `kept`."""
    sizes, _ = merge_axes(tensor.shape[:kept], [tensor.strides[:kept]])
    return tracer.shaped(tensor, (math.prod(sizes[:-1]), sizes[-1], math.prod(tensor.shape[kept:])))


def _lines_argument(lines: Tensor) -> Argument:
    return lines, lines.shape[1], *lines.strides


def _reduce_lines(
    tracer: Tracer, operation: Fold | Search, lines: Tensor, dtype: DataType
) -> Tensor:
    kernel = kernels.lines("reduce", operation, lines.dtype, dtype)
    result, length = Tensor.new(dtype, lines.shape[:2]), lines.shape[2]
    largest_team = kernel.threads
    if lines.strides[2] != 1:  # Leave room for a warp's worth of neighbouring lines.
        largest_team //= smaller(WARP_SIZE, result.size)
    team = 1 << (smaller(largest_team, larger(1, length // 4)).bit_length() - 1)
    arguments = (_lines_argument(lines), result, result.size, length, team)
    return tracer.launch(
        kernel, count_pieces(result.size * team, kernel.threads), arguments, result
    )


def _neutral(operation: Fold | Search, dtype: DataType) -> Any:
    """The result for no elements."""
    expect(not operation.startswith(("First", "Last")), "an empty axis has no extreme")
    if operation not in ("Max", "Min"):
        return {"Product": 1, "Mean": math.nan if dtype in _REALS else 0}.get(operation, 0)
    lowest, highest = (-math.inf, math.inf) if dtype in _REALS else (0, 1)
    if dtype.numpy.kind in "iu":
        lowest, highest = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return lowest if operation == "Max" else highest


def _squeezed(tracer: Tracer, node: Node, result: Term, axes: Sequence[int]) -> Term:
    if node.attributes["keepdims"]:
        return result
    return tracer.reshape(result, [size for at, size in enumerate(result.shape) if at not in axes])


@lowers(*_REAL_REDUCTIONS, types=_REALS, on_host=(1,))
@lowers(*_REDUCTIONS, on_host=(1,))
def _reduction(tracer: Tracer, node: Node, x: Term, axes: Array | None = None) -> Term:
    before, fold, after = (_REDUCTIONS | _REAL_REDUCTIONS)[node.op]
    chosen, dtype = reduced_axes(node, len(x.shape), axes), x.dtype
    if before:
        x = tracer.apply(before, x, dtype=wide(dtype))
    result: Term = reduce(tracer, fold, tracer.unrounded(x), chosen, wide(dtype))
    result = _squeezed(tracer, node, result, chosen)
    return tracer.declared_as(tracer.apply(after, result) if after else result, dtype)


@lowers("ReduceLogSumExp", types=_REALS, on_host=(1,))
def _log_sum_exp(tracer: Tracer, node: Node, x: Term, axes: Array | None = None) -> Term:
    chosen, x = reduced_axes(node, len(x.shape), axes), tracer.realize(x)
    origin = tracer.apply("isfinite({0}) ? {0} : 0", reduce(tracer, "Max", x, chosen))
    terms = tracer.apply("exp({0} - {1})", x, origin, dtype=wide(x.dtype))
    result = tracer.apply("{0} + log({1})", origin, reduce(tracer, "Sum", terms, chosen))
    return _squeezed(tracer, node, result, chosen)


@lowers(*_SEARCHES)
def _search(tracer: Tracer, node: Node, x: Term) -> Term:
    axes = normalized_axes([node.attributes["axis"]], len(x.shape))
    search = _SEARCHES[node.op][bool(node.attributes.get("select_last_index"))]
    return _squeezed(tracer, node, reduce(tracer, search, x, axes, DataType.INT64), axes)


@lowers("Hardmax", types=_REALS)
def _hardmax(tracer: Tracer, node: Node, x: Term) -> Term:
    shape = x.shape
    (axis,) = normalized_axes([node.attributes["axis"]], len(shape))
    if 0 in shape:
        return x
    if node.version < 13:
        x = tracer.reshape(x, (*shape[:axis], math.prod(shape[axis:])))
    best = reduce(tracer, "FirstMax", x, [axis], DataType.INT64)
    position = Coordinate((x.shape[axis], *[1] * (len(x.shape) - axis - 1)))
    return tracer.reshape(tracer.apply("{0} == {1}", best, position, dtype=x.dtype), shape)


@lowers("CumSum", "CumProd", types=C_TYPES.keys() - {DataType.BOOL}, on_host=(1,))
def _scan(tracer: Tracer, node: Node, x: Term, axes: Array) -> Term:
    expect(axes.size == 1, "the axis must be one number")
    (axis,) = normalized_axes(axes.ravel(), len(x.shape))
    if 0 in x.shape:
        return x
    fold: Fold = "Sum" if node.op == "CumSum" else "Product"
    source, result = tracer.dense(x), Tensor.new(x.dtype, x.shape)
    length = x.shape[axis]
    shape = (math.prod(x.shape[:axis]), length, math.prod(x.shape[axis + 1 :]))
    lines, sums = (tracer.shaped(each, shape).moved(1, 2) for each in (source, result))
    if node.attributes["reverse"]:
        lines, sums = (each.along(2, range(length)[::-1]) for each in (lines, sums))
    if node.attributes["exclusive"]:
        tracer.assign(sums.along(2, range(1)), Tensor.of(_neutral(fold, x.dtype), x.dtype))
        sums = sums.between(2, 1, length)
    kernel = kernels.lines("scan", fold, x.dtype, x.dtype)
    arguments = (_lines_argument(lines), _lines_argument(sums), sums.shape[2])
    block = (smaller(kernel.threads, round_up(length, WARP_SIZE)), 1)
    tracer.launch(kernel, shape[0] * shape[2], arguments, sums, block=block)
    return result
