"""Matrix products. Operands are laid out along the summed axis: weights once, on the host."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from epkit.sdk import DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import FLOATS, GEMV_ROWS, TILES, WARP_SIZE, Arithmetic, Kernel
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.tensors import Sizes, Tensor, count_pieces, expect, expect_broadcast
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import broadcast_shape


def tiled_kernel(
    tracer: Tracer, name: Literal["gemm", "convolution"], dtype: DataType, shape: Sizes
) -> tuple[Kernel, int]:
    """The kernel for a result of (batches, rows, columns), and how many blocks it takes."""
    batches, rows, columns = shape
    blocks = {
        tile: batches * count_pieces(rows, tile) * count_pieces(columns, tile) for tile in TILES
    }
    small, large = TILES
    fills_gpu = blocks[large] >= tracer.multiprocessors and min(rows, columns) > small
    tile = large if fills_gpu else small
    arithmetic: Arithmetic = "tf32" if tracer.use_tf32 else "float32"
    arithmetic = "float16" if dtype is DataType.FLOAT16 else arithmetic
    return kernels.tiled(name, arithmetic, tile), blocks[tile]


def multiply_rows(tracer: Tracer, left: Tensor, right: Tensor) -> Product:
    """Each row of `left` times each of `right`. Both are non-empty batches of `tracer.rows`."""
    (batches, rows, depth), columns = left.shape, right.shape[1]
    shape = (batches, rows, columns)
    arguments = [matrices_argument(left), matrices_argument(right), rows, columns, depth]
    if rows <= GEMV_ROWS[-1]:
        kernel, blocks = gemv_kernel("gemv", left.dtype, shape)
        arguments.insert(2, batches)
    else:
        kernel, blocks = tiled_kernel(tracer, "gemm", left.dtype, shape)
    return pending_product(kernel, blocks, arguments, left.dtype, shape)


def matmul(tracer: Tracer, a: Term, b: Term) -> Term:
    """What MatMul computes."""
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
    return tracer.reshape(product, shape)


def matrices_argument(tensor: Tensor) -> Argument:
    return tensor, *tensor.strides[:2]


def gemv_kernel(
    name: Literal["gemv", "gemv_4bit"], dtype: DataType, shape: Sizes
) -> tuple[Kernel, int]:
    batches, rows, columns = shape
    kernel = kernels.gemv(name, dtype, next(count for count in GEMV_ROWS if count >= rows))
    return kernel, count_pieces(batches * columns, kernel.threads // WARP_SIZE)


def pending_product(
    kernel: Kernel, blocks: int, arguments: list[Argument], dtype: DataType, shape: Sizes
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
    result = matmul(tracer, a, b)
    if isinstance(result, Product):  # Anything else is all zeros.
        result = replace(result, scale=attributes["alpha"])
    if c is None or attributes["beta"] == 0:
        return result
    expect_broadcast(c.shape, result.shape)
    if attributes["beta"] != 1:
        c = tracer.apply("{0} * {1}", c, float(attributes["beta"]))
    return add(tracer, result, c)
