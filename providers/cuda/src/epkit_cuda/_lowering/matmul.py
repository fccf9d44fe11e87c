"""Matrix products. Operands are laid out along the summed axis: weights once, on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from epkit.sdk import DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import (
    FLOATS,
    GEMV_ROWS,
    HALVES,
    TILES,
    WARP_SIZE,
    Gemv,
    Kernel,
    Tiled,
    pack_width,
)
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.tensors import Sizes, Tensor, count_pieces, expect, expect_broadcast
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import broadcast_shape

_SHORTEST_SLICE_BYTES = 256  # Of each row. In less, the main loop would hardly get going.
_MOST_SLICES = 32


def count_slices(tracer: Tracer, blocks: int, length: int, shortest: int) -> int:
    """Into how many slices to cut an axis of `length`, so that `blocks` for each fill the GPU.

    It is a power of two, so that it seldom changes as a sequence grows.
    """
    slices = 1
    while (
        slices < _MOST_SLICES
        and length >= 2 * slices * shortest
        and blocks * slices < tracer.multiprocessors
    ):
        slices *= 2
    return slices


def tiled_product(
    tracer: Tracer,
    name: Tiled,
    arguments: Sequence[Argument],
    dtype: DataType,
    shape: Sizes,
    depth: int,
) -> Product:
    """A result of (batches, rows, columns), each of whose elements sums `depth` terms."""
    batches, rows, columns = shape
    tiles = {
        side: batches * count_pieces(rows, side) * count_pieces(columns, side) for side in TILES
    }
    small, large = TILES
    fills_gpu = tiles[large] >= tracer.multiprocessors and rows > small and columns > small
    side = large if fills_gpu else small
    kernel = kernels.tiled(name, dtype, dtype in HALVES or tracer.use_tf32, side)
    count = count_slices(tracer, tiles[side], depth, _SHORTEST_SLICE_BYTES // dtype.numpy.itemsize)
    if count == 1:
        return _pending(kernel, tiles[side], (*arguments, (None, 1, 0)), dtype, shape)

    sums = Tensor.new(DataType.FLOAT, (count, *shape))
    slices = (sums, count, math.prod(shape))
    width = pack_width(dtype, columns)
    adder = kernels.add_slices(dtype, width)
    blocks = count_pieces(math.prod(shape) // width, adder.threads)
    product = _pending(adder, blocks, (slices, columns), dtype, shape)
    unused_epilogue = product.epilogue(sums)
    tracer.launch(kernel, tiles[side] * count, (*arguments, slices, unused_epilogue), sums)
    return product


def gemv_product(
    name: Gemv, arguments: Sequence[Argument], dtype: DataType, shape: Sizes
) -> Product:
    batches, rows, columns = shape
    kernel = kernels.gemv(name, dtype, next(count for count in GEMV_ROWS if count >= rows))
    blocks = count_pieces(batches * columns, kernel.threads // WARP_SIZE)
    return _pending(kernel, blocks, arguments, dtype, shape)


def multiply_rows(tracer: Tracer, left: Tensor, right: Tensor) -> Product:
    """Each row of `left` times each of `right`. Both are non-empty batches of `tracer.rows`."""
    (batches, rows, depth), columns = left.shape, right.shape[1]
    shape = (batches, rows, columns)
    operands, sizes = (matrices_argument(left), matrices_argument(right)), (rows, columns, depth)
    if rows <= GEMV_ROWS[-1]:
        return gemv_product("gemv", (*operands, batches, *sizes), left.dtype, shape)
    return tiled_product(tracer, "gemm", (*operands, *sizes), left.dtype, shape, depth)


def matmul(tracer: Tracer, a: Term, b: Term, scale: float = 1.0) -> Term:
    """What MatMul computes, times `scale`."""
    expect(a.shape and b.shape, "a scalar is not a matrix")
    expect(a.dtype is b.dtype, f"{a.dtype} cannot be multiplied by {b.dtype}")
    left = a if len(a.shape) > 1 else tracer.reshape(a, (1, *a.shape))
    right = (
        tracer.shaped(b, (1, *b.shape)) if len(b.shape) == 1 else tracer.realize(b).moved(-1, -2)
    )
    (rows, depth), (columns, right_depth) = left.shape[-2:], right.shape[-2:]
    expect(depth == right_depth, f"shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, *[rows] * (len(a.shape) > 1), *[columns] * (len(b.shape) > 1))
    if 0 in shape or depth == 0:
        return tracer.full(0, a.dtype, shape)

    batches = math.prod(batch)
    left_rows, right_rows = tracer.rows(left), tracer.rows(right)
    padded = left_rows.shape[-1]
    if (
        math.prod(right.shape[:-2]) == 1
    ):  # All batches share the right operand, so their rows can be stacked.
        batches, rows = 1, batches * rows
    else:
        left_rows = left_rows.broadcast((*batch, rows, padded))
        right_rows = right_rows.broadcast((*batch, columns, padded))
    product = multiply_rows(
        tracer,
        tracer.shaped(left_rows, (batches, rows, padded)),
        tracer.shaped(right_rows, (batches, columns, padded)),
    )
    return tracer.reshape(replace(product, scale=scale), shape)


def matrices_argument(tensor: Tensor) -> Argument:
    return tensor, *tensor.strides[:2]


def _pending(
    kernel: Kernel, blocks: int, arguments: Sequence[Argument], dtype: DataType, shape: Sizes
) -> Product:
    return Product(
        kernel=kernel, blocks=blocks, arguments=arguments, dtype=dtype, shape=shape, order=(0, 1, 2)
    )


@lowers("MatMul", types=FLOATS)
def _matmul(tracer: Tracer, node: Node, a: Term, b: Term) -> Term:
    return matmul(tracer, a, b)


@lowers("Gemm", types=FLOATS)
def _gemm(tracer: Tracer, node: Node, a: Term, b: Term, c: Term | None = None) -> Term:
    attributes = node.attributes
    fits = len(b.shape) == 2 and (len(a.shape) == 2 or node.version >= 29)
    expect(fits, f"shapes {a.shape} and {b.shape} are not of matrices")
    a = tracer.realize(a).moved(-1, -2) if attributes["transA"] and len(a.shape) > 1 else a
    b = tracer.realize(b).transposed(1, 0) if attributes["transB"] else b
    result = matmul(tracer, a, b, attributes["alpha"])
    if c is None or attributes["beta"] == 0:
        return result
    expect_broadcast(c.shape, result.shape)
    if attributes["beta"] != 1:
        c = tracer.apply("{0} * {1}", c, float(attributes["beta"]))
    return add(tracer, result, c)
