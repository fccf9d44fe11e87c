"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

from epkit.sdk import Array, DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, is_float, require
from epkit_toolkit._decompositions.rules import rewrites

_FROM_A_SHAPE = "RangeOfShape"
"""Ends the name of the Range that a Range is rewritten to, which is rewritten no further."""


@rewrites("ConstantOfShape")
def _constant_of_shape(g: Builder, shape: Tensor, *, value: Array | None = None) -> Tensor:
    if value is None:
        return g.constant(0, DataType.FLOAT).op("Expand", shape)
    require(value.size == 1)
    return g.constant(value.reshape(()), DataType.of(value.dtype)).op("Expand", shape)


@rewrites("EyeLike", widens=False)
def _eye_like(g: Builder, x: Tensor, *, k: int, dtype: int = 0) -> Tensor:
    require(x.rank == 2)
    return (x.positions(1) - x.positions(0)).equals(k)


@rewrites("Range")
def _range(
    g: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    """The length becomes that of a tensor, so that counting up to it is arithmetic on a shape."""
    require(not g.node.name.rpartition("_")[0].endswith(_FROM_A_SHAPE))
    require(stash_type == DataType.FLOAT)
    start, limit, delta = (each.reshape() for each in (start, limit, delta))
    if is_float(start.dtype):
        first, last, step = (each.cast(DataType.DOUBLE) for each in (start, limit, delta))
        count = ((last - first) / step).op("Ceil").cast(DataType.INT64)
    else:
        first, last, step = (each.cast(DataType.INT64) for each in (start, limit, delta))
        count = (last - first + step - step.op("Sign")) / step
    length = g.full([count.op("Max", 0).reshape(1)], False, DataType.BOOL).size(0)
    return g.positions(length, _FROM_A_SHAPE).cast(step.dtype) * step + first
