"""Reductions, running totals and orderings along axes."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Unary


class Reduction(Unary):
    axes: Value | None = None
    _: KW_ONLY
    keepdims: bool = True
    noop_with_empty_axes: bool = False

    ignores = ("axes",)


class ReduceSum(Reduction): ...


class ReduceMean(Reduction): ...


class ReduceProd(Reduction): ...


class ReduceMax(Reduction): ...


class ReduceMin(Reduction): ...


class ReduceL1(Reduction): ...


class ReduceSumSquare(Reduction): ...


class Cumulative(Unary):
    axis: Value
    _: KW_ONLY
    exclusive: bool = False
    reverse: bool = False


class CumSum(Cumulative): ...


class CumProd(Cumulative): ...


class LogCumSumExp(Unary):
    _: KW_ONLY
    axis: int = 0


class ArgExtreme(Unary):
    _: KW_ONLY
    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False


class ArgMax(ArgExtreme): ...


class ArgMin(ArgExtreme): ...


class TopK(Unary):
    """The result is always sorted."""

    k: Value
    _: KW_ONLY
    axis: int = -1
    largest: bool = True

    ignores = ("k", "sorted")


class Unique(Unary):
    _: KW_ONLY
    axis: int | None = None
    sorted: bool = True
