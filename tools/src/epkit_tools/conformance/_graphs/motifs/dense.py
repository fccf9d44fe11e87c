"""Matrix products, and what stands before and after them."""

from __future__ import annotations

import math

import numpy as np

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Tensor, least
from epkit_tools.conformance._graphs.motifs.activations import activation, scaled
from epkit_tools.conformance._graphs.motifs.epilogues import epilogue
from epkit_tools.conformance._graphs.motifs.operands import broadcasting, width


def project(b: Builder, x: Tensor, columns: int) -> Tensor:
    """Multiply by weights that keep the magnitude of the values."""
    depth = x.shape[-1]
    spread = 1 / math.sqrt(least(depth))
    if b.chance.happens(0.15):
        weights = b.op("Transpose", b.weights((columns, depth), x, spread))
    else:
        weights = b.weights((depth, columns), x, spread)
    return b.op("MatMul", x, weights)


def _columns(b: Builder, x: Tensor) -> int:
    return b.chance.choose(x.size(-1), width(b))


def layer(b: Builder, x: Tensor) -> Tensor:
    if b.chance.deviates():
        shape = b.chance.choose((x.size(-1),), (1, 1, x.size(-1), _columns(b, x)))
        return epilogue(b, b.op("MatMul", x, b.weights(shape, x)), -1)
    return epilogue(b, project(b, x, _columns(b, x)), -1, x)


def gemm(b: Builder, x: Tensor) -> Tensor:
    a = rows = x if x.rank == 2 else b.op("Flatten", x, axis=b.axis(-1, x))
    depth, columns = x.size(-1), _columns(b, x)
    transposes_a, transposes_b = b.chance.happens(0.25), b.chance.happens()
    if transposes_a:
        a = b.op("Transpose", rows)
    shape = (columns, depth) if transposes_b else (depth, columns)
    weights = b.weights(shape, x, 1 / math.sqrt(depth))
    count = rows.shape[0]
    addend = b.chance.choose(
        *[(columns,)] * 4, None, (), (1, columns), (count, 1), (count, columns)
    )
    y = b.op(
        "Gemm",
        *(a, weights, None if addend is None else b.weights(addend, x)),
        transA=int(transposes_a),
        transB=int(transposes_b),
        alpha=b.chance.choose(None, None, None, 0.5, -2.0),
        beta=b.chance.choose(None, None, None, 0.25, 0.0),
    )
    return epilogue(b, y, -1, rows)


def gated_layer(b: Builder, x: Tensor) -> Tensor:
    hidden = width(b)
    gated = b.op("Mul", activation(b, project(b, x, hidden)), project(b, x, hidden))
    return epilogue(b, gated, -1)


def transposed_product(b: Builder, x: Tensor) -> Tensor:
    """A product of two computed operands. A kernel can absorb only some of the transposes."""

    def arriving_transposed(shape_of: Tensor, columns: int) -> Tensor:
        batch = [b.chance.choose(size, size, 1) for size in shape_of.shape[:-2]]
        shape = (*batch, shape_of.shape[-1], columns)
        order = _order(b, len(shape))
        source = b.data(tuple(shape[order.index(axis)] for axis in range(len(shape))), x.dtype)
        return b.op("Transpose", source, perm=order)

    left = b.op("Transpose", x, perm=_order(b, x.rank)) if b.chance.happens() else x
    if b.chance.happens(0.25):
        right = b.op("Transpose", left, perm=_last_two_swapped(left.rank))
    else:
        right = arriving_transposed(left, min(width(b), 17))
    y = b.op("MatMul", left, right)
    return epilogue(b, scaled(b, y, 0.25) if b.chance.happens() else y, -1)


def _last_two_swapped(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _order(b: Builder, rank: int) -> list[int]:
    usual = _last_two_swapped(rank)
    return b.chance.choose(usual, usual, list(range(rank)), b.chance.shuffled(usual))


def embedding(b: Builder, x: Tensor) -> Tensor:
    words = b.chance.between(2, 20)
    ids = b.feed(x.shape[:-1], lambda n: b.chance.values.integers(-words, words, n), np.int64)
    y = b.op("Add", x, b.op("Gather", b.weights((words, x.size(-1)), x), ids))
    return b.op("Add", y, b.weights(broadcasting(b, y), y))
