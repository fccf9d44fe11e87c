"""Products of floats with weights of 2 or 4 bits, which stay that narrow on the NPU."""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array
from epkit_qnn._builder import Builder
from epkit_qnn._floats import FLOAT16
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import pad
from epkit_qnn._program import FLOAT, HALF, Blocks, Tensor, Unsupported, require
from epkit_qnn._registry import lowers


def low_bit_product(
    b: Builder, x: Tensor, codes: Array, scales: Array, zero_points: Array, bits: int
) -> Tensor:
    """`x @ weights.T`. Each row of signed `codes` is in equal blocks, with a scale for each."""
    (columns, depth), count = codes.shape, scales.shape[1]
    block = depth // count
    require(b.floats is FLOAT16, "only HTP multiplies by narrow weights, and only in float16")
    require(x.rank and x.size, "QNN cannot handle a tensor with no elements")
    require(block * bits % 32 == 0, "HTP needs blocks of weights that fill whole words")
    parameters = np.stack(np.broadcast_arrays(scales, -zero_points), -1, dtype=FLOAT)
    require(FLOAT16.holds(parameters * 2**bits), "its scales are beyond float16")

    rows = b.reshape(x, (1, 1, x.size // x.shape[-1], x.shape[-1]))
    rows = pad(b, rows, [(0, 0), (0, 0), (0, 0), (0, depth - x.shape[-1])], 0)
    # HTP takes such weights only in a convolution, and with tensors that are declared as float16.
    kernel = Tensor((1, 1, depth, columns), codes.dtype, contents=codes.T[None, None])
    kernel.blocks = Blocks(bits, (1, 1, block, 1), np.ascontiguousarray(parameters))
    product = b.op(
        "Conv2d",
        [b.op("Cast", [rows], None, HALF), kernel],
        (*rows.shape[:3], columns),
        stride=[1, 1],
        pad_amount=[(0, 0), (0, 0)],
    )
    return b.reshape(b.op("Cast", [product], None, FLOAT), (*x.shape[:-1], columns))


def _signed_codes(packed: Array, bits: int) -> Array:
    """Each byte of a matrix's rows as its codes, the low bits first, less the middle code."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    table: Array = (fields - 2 ** (bits - 1)).astype(np.int8)
    return table[packed].reshape(len(packed), -1)


@lowers("com.microsoft.MatMulNBits", floats_only=True)
def _matmul_nbits(b: Builder, call: Call) -> Tensor:
    """What is refused here runs as its decomposition, with the weights in float16."""
    depth, columns, bits, block = map(call.attribute, ("K", "N", "bits", "block_size"))
    x, (packed, scales, zeros), bias = call[0], map(call.array, (1, 2, 3)), call.get(5)
    require(bits in (2, 4), "HTP is inexact with blocks of 8 bits")
    require(call.node.input(4) is None, "HTP takes no g_idx")
    if packed is None or scales is None or (zeros is None and call.node.input(3)):
        raise Unsupported("its weights are not constants")
    require(min(depth, columns, block) > 0 and x.shape[-1:] == (depth,), "its sizes do not fit")
    count = -(-depth // block)
    fits = packed.size * 8 == columns * count * block * bits and scales.size == columns * count
    require(fits and packed.dtype == np.uint8 and block * bits % 8 == 0, "its weights do not fit")
    zero_points = np.zeros((), np.int8)
    if zeros is not None:
        require(zeros.dtype == np.uint8, "HTP takes only whole zero points")
        require(zeros.size == columns * -(-count * bits // 8), "its zero points do not fit")
        zero_points = _signed_codes(zeros.reshape(columns, -1), bits)[:, :count]
    codes = _signed_codes(packed.reshape(columns, -1), bits)
    y = low_bit_product(b, x, codes, scales.reshape(columns, count), zero_points, bits)
    return b.add(y, bias) if bias else y
