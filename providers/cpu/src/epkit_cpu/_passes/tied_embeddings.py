"""Holding a tied embedding once.

A language model often uses one table to embed tokens and, transposed, to compute logits. The
product needs it packed, so the embedding then reads its rows from the packed form. Tables are
compared by their contents, because some exporters write two copies.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_cpu._builder import temporary
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import (
    Cast,
    Gather,
    GatherBlockQuantized,
    GatherColumns,
    GatherLowBitColumns,
    LowBitMatMul,
    MatMul,
)
from epkit_cpu._steps import Routine, Step

_MIN_ELEMENTS = 1 << 15  # A smaller table is not worth a slower lookup.
_ROWS_COMPARED_AT_ONCE = 256
_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)


def share_tied_embeddings(routine: Routine) -> None:
    for gather in list(routine.steps_of(Gather)):
        if _is_large_table(gather.kernel.x, *_FLOATS) and gather.kernel.axis == 0:
            _tie_floats(routine, gather)
    for quantized in routine.steps_of(GatherBlockQuantized):
        if _is_large_table(quantized.kernel.x, DataType.UINT8):
            _tie_low_bits(routine, quantized)


def _is_large_table(value: Value, *dtypes: DataType) -> bool:
    is_table = value.is_constant and value.dtype in dtypes and value.rank == 2
    return is_table and _size_of(value) >= _MIN_ELEMENTS


def _size_of(constant: Value) -> int:
    return math.prod(size for size in constant.shape or () if isinstance(size, int))


def _tie_floats(routine: Routine, step: Step[Any]) -> None:
    gather: Gather = step.kernel
    for each in routine.steps_of(MatMul):
        product, b = each.kernel, each.kernel.b
        is_plain = product.scale is None and product.alpha == 1
        if not is_plain or not _is_large_table(b, DataType.FLOAT):
            continue
        if (b.shape if product.transB else (b.shape or ())[::-1]) != gather.x.shape:
            continue
        if product.bfloat16 and gather.x.dtype is not DataType.BFLOAT16:
            continue
        weights = np.asarray(b.constant)
        packed = DataType.BFLOAT16 if product.bfloat16 else DataType.FLOAT
        rows = weights if product.transB else weights.T
        if _same_rows(np.asarray(gather.x.constant), rows, packed):
            step.kernel = GatherColumns(
                gather.indices, b, transB=product.transB, bfloat16=product.bfloat16
            )
            step.packing = each.packing = each
            if gather.x.dtype and gather.x.dtype is not DataType.FLOAT:
                _cast_result(routine, step, gather.x.dtype)
            return


def _cast_result(routine: Routine, step: Step[Any], dtype: DataType) -> None:
    floats = temporary(DataType.FLOAT)
    cast: Step[Kernel] = Step(Cast(floats, to=int(dtype)), step.outputs, step.nodes)
    step.outputs = [floats]
    routine.steps.insert(routine.steps.index(step) + 1, cast)


def _same_rows(first: Array, second: Array, dtype: DataType | None = None) -> bool:
    """Bit for bit, as `dtype`. Bands keep a transposed table in the cache, and end early."""

    def bits(rows: Array) -> bytes:
        return (rows.astype(dtype.numpy, copy=False) if dtype else rows).tobytes()

    bands = (
        slice(start, start + _ROWS_COMPARED_AT_ONCE)
        for start in range(0, len(first), _ROWS_COMPARED_AT_ONCE)
    )
    return all(bits(first[band]) == bits(second[band]) for band in bands)


def _tie_low_bits(routine: Routine, step: Step[Any]) -> None:
    gather: GatherBlockQuantized = step.kernel
    for each in routine.steps_of(LowBitMatMul):
        product = each.kernel
        if product.scales and _reads_columns_of(gather, product):
            step.kernel = GatherLowBitColumns(
                gather.indices,
                product.b,
                product.scales,
                product.zeros,
                K=product.K,
                N=product.N,
                block_size=product.block_size,
                bits=product.bits,
            )
            step.packing = each.packing = each
            return


def _reads_columns_of(gather: GatherBlockQuantized, product: LowBitMatMul) -> bool:
    if (gather.bits, gather.block_size) != (product.bits, product.block_size):
        return False
    if gather.gather_axis != 0 or gather.quantize_axis not in (1, -1) or gather.block_size <= 0:
        return False
    blocks, rest = divmod(product.K, product.block_size)
    pairs = [
        (gather.scales, product.scales, blocks),
        (gather.zeros, product.zeros, math.ceil(blocks * product.bits / 8)),
        (gather.x, product.b, product.K * product.bits // 8),
    ]
    return rest == 0 and all(
        _is_same(table, weights, (product.N, width)) for table, weights, width in pairs
    )


def _is_same(table: Value | None, weights: Value | None, shape: tuple[int, int]) -> bool:
    """Whether both are absent, or are constants that differ only in their shapes."""
    if table is None or weights is None:
        return table is weights
    if not table.is_constant or not weights.is_constant or table.dtype is not weights.dtype:
        return False
    if table.shape != shape or _size_of(weights) != _size_of(table):
        return False
    return _same_rows(np.asarray(table.constant), np.reshape(np.asarray(weights.constant), shape))
