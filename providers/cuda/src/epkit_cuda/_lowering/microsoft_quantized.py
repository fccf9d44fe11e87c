"""com.microsoft's quantized operators."""

from __future__ import annotations

import math
from dataclasses import replace

from epkit.sdk import DataType, Node
from epkit_cuda._compiler.kernels import FLOATS, GEMV_ROWS
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.matmul import gemv_product, matrices_argument, tiled_product
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.tensors import count_pieces, expect, round_up
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of

_BITS = (2, 4, 8)
_NIBBLES = (DataType.INT4, DataType.UINT4)
_CODES_AT_ONCE = 8  # The kernels read as many, and so the input's rows are padded to a multiple.


def _unusual_quantization(node: Node) -> str | None:
    attributes, zero_points = attributes_of(node), node.input(3)
    block_size = attributes["block_size"]
    if attributes["bits"] not in _BITS or block_size < 16 or block_size & (block_size - 1):
        return "only weights of 2, 4 or 8 bits, in blocks of 16, 32, 64 and so on, have a kernel"
    if node.input(4) or (zero_points and zero_points.dtype is not DataType.UINT8):
        return "no kernel for reordered groups, or for zero points that are not packed"
    return None


@lowers("com.microsoft.MatMulNBits", types=FLOATS, refuse=_unusual_quantization)
def _low_bit_matmul(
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
    bits, blocks = attributes_of(node)["bits"], count_pieces(depth, block_size)
    code_bytes, zero_bytes = blocks * block_size * bits // 8, count_pieces(blocks * bits, 8)
    weights = (
        tracer.dense(tracer.reshape(codes, (columns, code_bytes))),
        tracer.dense(tracer.cast(tracer.reshape(scales, (columns, blocks)), a.dtype)),
        tracer.dense(tracer.reshape(zero_points, (columns, zero_bytes))) if zero_points else None,
        (blocks, block_size.bit_length() - 1, code_bytes // 4, zero_bytes),
    )
    rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], columns)
    if rows == 0:
        return tracer.full(0, a.dtype, shape)

    left = tracer.shaped(
        tracer.rows(a, multiple=_CODES_AT_ONCE), (1, rows, round_up(depth, _CODES_AT_ONCE))
    )
    arguments = (matrices_argument(left), weights, bits, rows, columns, left.shape[2])
    matrix = (1, rows, columns)
    if rows <= GEMV_ROWS[-1]:
        product = gemv_product("gemv_low_bit", arguments, a.dtype, matrix)
    else:
        product = tiled_product(tracer, "gemm_low_bit", arguments, a.dtype, matrix, depth)
    result = tracer.reshape(product, shape)
    return result if bias is None else add(tracer, result, tracer.reshape(bias, (columns,)))


def _unusual_table(node: Node) -> str | None:
    attributes, (data, indices, scales, *zero_points) = attributes_of(node), node.reads()
    rank = data.rank or 0
    if not (
        rank >= 2
        and attributes["gather_axis"] in (0, -rank)
        and attributes["quantize_axis"] in (-1, rank - 1)
    ):
        return "only rows of the first axis, in blocks along the last, have a kernel"
    is_known = (
        attributes["bits"] in (_BITS if data.dtype is DataType.UINT8 else (4,))
        and 0 < attributes["block_size"] < 2**31
        and indices.dtype in (DataType.INT32, DataType.INT64)
        and scales.dtype in FLOATS
        and all(each.dtype is data.dtype for each in zero_points)
    )
    return None if is_known else "no kernel for a table of these types and blocks"


@lowers(
    "com.microsoft.GatherBlockQuantized", types=(DataType.UINT8, *_NIBBLES), refuse=_unusual_table
)
def _gather_quantized(
    tracer: Tracer, node: Node, data: Term, indices: Term, scales: Term, zeros: Term | None = None
) -> Term:
    """Only the chosen rows are decoded. Arrays of int4 or uint4 have one code to a byte."""
    bits, block_size = (attributes_of(node)[name] for name in ("bits", "block_size"))
    per_byte = 1 if data.dtype in _NIBBLES else 8 // bits
    *outer, length = (*data.shape[:-1], data.shape[-1] * per_byte)
    blocks = count_pieces(length, block_size)
    fits = scales.shape == (*outer, blocks) and (
        zeros is None or zeros.shape == (*outer, count_pieces(blocks, per_byte))
    )
    expect(fits, f"the scales or the zero points do not fit data of shape {data.shape}")
    rows = tracer.shaped(indices, (*indices.shape, *[1] * len(outer)))
    column = Coordinate((length,))

    def element(term: Term, columns_served: int) -> Term:
        table = tracer.dense(term)
        table = replace(table, dtype=DataType.UINT8) if table.dtype in _NIBBLES else table
        strides = (*[0] * len(indices.shape), *table.strides[1:-1], 0)
        starts = table.view((*indices.shape, *outer[1:], 1), strides)
        row = tracer.checked_offset(rows, table, 0)
        return tracer.look_up(
            starts, tracer.apply(f"{{0}} + {{1}} / {columns_served}", row, column)
        )

    def code(byte: str, index: str) -> str:
        # Flipping the sign bit adds 8, which the zero point takes away again.
        flip = " ^ 8" if data.dtype is DataType.INT4 else ""
        return f"({byte} >> {index} % {per_byte} * {bits} & {2**bits - 1}{flip})"

    operands = [element(scales, block_size), column, element(data, per_byte)]
    zero = "0" if data.dtype is DataType.UINT4 else str(2 ** (bits - 1))
    if zeros is not None:
        operands.append(element(zeros, block_size * per_byte))
        zero = code("{3}", f"{{1}} / {block_size}")
    return tracer.apply(f"{{0}} * ({code('{2}', '{1}')} - {zero})", *operands)
