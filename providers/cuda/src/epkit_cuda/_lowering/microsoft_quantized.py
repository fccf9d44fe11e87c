"""com.microsoft's quantized operators."""

from __future__ import annotations

import math

from epkit.sdk import DataType, Node
from epkit_cuda._compiler.kernels import FLOATS, GEMV_ROWS
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.matmul import gemv_kernel, matmul, matrices_argument, pending_product
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of


def _unusual_quantization(node: Node) -> str | None:
    attributes, zero_points = attributes_of(node), node.input(3)
    block_size = attributes["block_size"]
    if attributes["bits"] != 4 or block_size < 16 or block_size & (block_size - 1):
        return "only weights of 4 bits, in blocks of 16, 32, 64 and so on, have a kernel"
    if node.input(4) or (zero_points and zero_points.dtype is not DataType.UINT8):
        return "no kernel for reordered groups, or for zero points that are not packed"
    return None


@lowers("com.microsoft.MatMulNBits", types=FLOATS, refuse=_unusual_quantization)
def _matmul_4bit(
    tracer: Tracer,
    node: Node,
    a: Term,
    codes: Term,
    scales: Term,
    zero_points: Term | None = None,
    groups: None = None,
    bias: Term | None = None,
) -> Term:
    depth, columns, block_size = (node.attributes[name] for name in ("K", "N", "block_size"))
    expect(a.shape[-1:] == (depth,) and min(depth, columns) > 0, f"{a.shape} does not end in K")
    expect(codes.dtype is DataType.UINT8, "the weights must be packed into uint8")
    blocks, rows = count_pieces(depth, block_size), math.prod(a.shape[:-1])
    codes = tracer.dense(tracer.reshape(codes, (columns, blocks, block_size // 2)))
    scales = tracer.dense(tracer.cast(tracer.reshape(scales, (columns, blocks)), a.dtype))
    if zero_points is not None:
        zero_points = tracer.dense(tracer.reshape(zero_points, (columns, count_pieces(blocks, 2))))

    result: Term
    if 0 < rows <= GEMV_ROWS[-1]:
        left = tracer.rows(tracer.reshape(a, (1, rows, depth)), multiple=block_size)
        shape = (1, rows, columns)
        kernel, launched = gemv_kernel("gemv_4bit", a.dtype, shape)
        arguments = [
            matrices_argument(left),
            codes,
            scales,
            zero_points,
            rows,
            columns,
            blocks,
            block_size,
        ]
        result = pending_product(kernel, launched, arguments, a.dtype, shape)
        result = tracer.reshape(result, (*a.shape[:-1], columns))
    else:
        weights = _dequantized(tracer, codes, scales, zero_points)
        result = matmul(tracer, a, weights.along(1, range(depth)).transposed(1, 0))
    return result if bias is None else add(tracer, result, tracer.reshape(bias, (columns,)))


def _dequantized(tracer: Tracer, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    columns, blocks, pairs = codes.shape
    zero: Term | int = 8
    if zeros is not None:
        unpacked = tracer.shaped(_nibbles(tracer, zeros), (columns, zeros.shape[1] * 2, 1, 1))
        zero = unpacked.along(1, range(blocks))
    scale = tracer.reshape(scales, (columns, blocks, 1, 1))
    weights = tracer.apply("{0} * ({1} - {2})", scale, _nibbles(tracer, codes), zero)
    return tracer.shaped(weights, (columns, blocks * pairs * 2))


def _nibbles(tracer: Tracer, packed: Tensor) -> Term:
    """With a new last axis for the low and the high half of each byte."""
    each_byte = tracer.reshape(packed, (*packed.shape, 1))
    return tracer.apply("{0} >> 4 * {1} & 15", each_byte, Coordinate((2,)))
