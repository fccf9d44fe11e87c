"""com.microsoft's operators on weights of a few bits.

Constant weights are unpacked to a byte each when a provider reads them, and become floats only
while a run uses them.
"""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import DataType, TensorType
from epkit_toolkit._decompositions.builder import Builder, Tensor, is_float, product, require
from epkit_toolkit._decompositions.families.quantization import dequantize_blocks
from epkit_toolkit._decompositions.rules import rewrites


def _unpacked(packed: Tensor, bits: int, *, centered: bool = False) -> Tensor:
    """Each byte of the last axis as its codes, the low bits first. `centered` makes them signed."""
    require(packed.dtype is DataType.UINT8 and bits in (2, 4, 8))
    g, dtype = packed.builder, DataType.INT8 if centered else DataType.UINT8
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    table = (codes - centered * 2 ** (bits - 1)).astype(dtype.numpy)
    if packed.value.is_constant:
        source = packed.value
        fields = g.deferred(
            lambda: table.take(np.asarray(source.constant), 0),
            TensorType(dtype, (*(source.shape or ()), 8 // bits)),
        )
    else:
        fields = g.constant(table, dtype).take(packed.cast(DataType.INT32))
    *leading, width = packed.sizes
    return fields.reshape(*leading, width * (8 // bits))


@rewrites("com.microsoft.MatMulNBits", widens=False)
def _matmul_nbits(
    g: Builder,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    bits: int,
    block_size: int,
    accuracy_level: int,  # It allows less precision, and does not demand it.
) -> Tensor:
    require(min(k, n, block_size) > 0 and block_size * bits % 8 == 0)
    blocks = math.ceil(k / block_size)
    codes = _unpacked(packed, bits, centered=not zeros).reshape(n, blocks * block_size)
    codes = codes.slice(1, 0, k).transpose(1, 0)
    scales = scales.reshape(n, blocks).transpose(1, 0)
    if zeros and is_float(zeros.dtype):
        zeros = zeros.reshape(n, blocks).transpose(1, 0)
    elif zeros:
        zeros = _unpacked(zeros.reshape(n, math.ceil(blocks * bits / 8)), bits)
        zeros = zeros.slice(1, 0, blocks).transpose(1, 0)
    if groups:
        rows = groups.slice(0, 0, k)
        scales, zeros, block_size = scales.take(rows), zeros and zeros.take(rows), 1
    if zeros and is_float(zeros.dtype):
        weights = dequantize_blocks(codes, scales.widened(), zeros, 0, block_size)
    else:
        weights = codes.op("DequantizeLinear", scales, zeros, axis=0, block_size=block_size)
    y = a @ weights.cast(a.dtype)
    return y + bias if bias else y


@rewrites("com.microsoft.GatherBlockQuantized", widens=False)
def _gather_block_quantized(
    g: Builder,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int,
    block_size: int,
    gather_axis: int,
    quantize_axis: int,
) -> Tensor:
    gathered, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    is_packed = data.dtype is DataType.UINT8
    require(is_packed or data.dtype in (DataType.INT4, DataType.UINT4))
    require(block_size > 0 and scales.rank == data.rank and (is_packed or bits == 4))
    if not is_packed:  # Gather takes nothing narrower than a byte.
        data, zeros = data.cast(DataType.INT8), zeros and zeros.cast(DataType.INT8)

    # Only the chosen rows are dequantized, unless they cut across blocks or bytes.
    gathers_first = gathered != blocked and not (is_packed and gathered == data.rank - 1)
    if gathers_first:
        require(scales.known_size(gathered) in (data.known_size(gathered), None))
        rows = indices.reshape(product(indices.sizes))
        data, scales = data.take(rows, gathered), scales.take(rows, gathered)
        zeros = zeros and zeros.take(rows, gathered)
    if is_packed:
        data = _unpacked(data, bits, centered=not zeros)
        zeros = zeros and _unpacked(zeros, bits).slice(-1, 0, scales.size(-1))
    y = data.op("DequantizeLinear", scales, zeros, axis=blocked, block_size=block_size)
    if not gathers_first:
        return y.take(indices, gathered)
    return y.reshape(*data.sizes[:gathered], *indices.sizes, *data.sizes[gathered + 1 :])
