"""Scaled dot-product attention, with the masks and the guards that exporters put into it."""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, Shape, Tensor, least
from epkit_tools.conformance._graphs.motifs.activations import scaled
from epkit_tools.conformance._graphs.motifs.dense import project
from epkit_tools.conformance._graphs.motifs.reshapes import keeping_leading_axes

_HEADS_FIRST = [0, 2, 1, 3]


def self_attention(b: Builder, x: Tensor) -> Tensor:
    """From the projections to the joining of the heads."""
    if x.rank != 3:
        return fed_attention(b, x)
    heads, depth = b.chance.choose(1, 2, 3), b.chance.choose(2, 4, 8, 16)

    def split_into_heads() -> Tensor:
        projected = project(b, x, heads * depth) if b.chance.happens(0.6) else None
        projected = projected or b.data((*x.shape[:2], heads * depth), x.dtype)
        if b.chance.happens(0.3):
            projected = b.op("Add", projected, b.weights((heads * depth,), x))
        return keeping_leading_axes(b, projected, 2, [heads, depth])

    query, value = (b.op("Transpose", split_into_heads(), perm=_HEADS_FIRST) for _ in range(2))
    if b.chance.happens():
        key = b.op("Transpose", split_into_heads(), perm=[0, 2, 3, 1])
    else:
        key = b.op("Transpose", split_into_heads(), perm=_HEADS_FIRST)
        key = b.op("Transpose", key, perm=[0, 1, 3, 2])
    mixed = _attend(b, query, key, value)
    if mixed.rank != 4:
        return mixed
    order = b.chance.usually(_HEADS_FIRST, b.chance.shuffled(_HEADS_FIRST))
    return keeping_leading_axes(b, b.op("Transpose", mixed, perm=order), 2, [-1])


def fed_attention(b: Builder, x: Tensor) -> Tensor:
    """x is the query. Keys and values may be shared among heads, and may extend a cache."""
    query = x
    if x.rank < 4 and not b.chance.deviates():
        query = b.on_axes("Unsqueeze", x, [1] if x.rank == 3 else [0, 1])
    batch = [
        b.chance.usually(size, 1) if size != 1 else b.chance.usually(1, 2)
        for size in query.shape[:-2]
    ]
    length = b.chance.choose(query.shape[-2], b.free_size(1, 20), b.free_size(30, 70))
    past = b.free_size(1, 5) if b.chance.happens(0.2) else None

    def sequence(depth: int) -> Tensor:
        present = b.data((*batch, length, depth), x.dtype)
        if past is None:
            return present
        joined = b.op("Concat", b.data((*batch, past, depth), x.dtype), present, axis=-2)
        b.output(joined)
        return joined

    key = sequence(x.size(-1))
    value = key if b.chance.deviates() else sequence(b.chance.choose(x.size(-1), 5))
    swapped = [*range(key.rank - 2), key.rank - 1, key.rank - 2]
    return _attend(b, query, b.op("Transpose", key, perm=swapped), value)


def _attend(b: Builder, query: Tensor, transposed_key: Tensor, value: Tensor) -> Tensor:
    scores = _scores(b, query, transposed_key)
    for _ in range(b.chance.usually(b.chance.choose(0, 1, 1, 1), 2)):
        scores = _masked(b, scores)
    if b.chance.deviates():
        scores = scaled(b, scores, 0.5)

    widens = scores.dtype == HALF and b.chance.happens(0.25)
    scores = b.cast(scores, FLOAT) if widens else scores
    axis = b.chance.choose(-2, 0) if b.chance.deviates(2) else -1
    weights = b.op("Softmax", scores, axis=b.axis(axis, scores))
    weights = b.cast(weights, HALF) if widens else weights
    if b.chance.happens(0.3):
        is_nan = b.op("IsNaN", weights, dtype=bool)
        instead = b.constant(b.chance.usually(0, 0.5), weights.dtype)
        weights = b.op("Where", is_nan, instead, weights, dtype=weights.dtype)
    mixed = b.op("MatMul", weights, value)
    if b.chance.deviates():
        b.output(b.op("MatMul", b.chance.choose(weights, b.cast(scores, value.dtype)), value))
    return mixed


def _scores(b: Builder, query: Tensor, key: Tensor) -> Tensor:
    scale = b.chance.usually(1 / math.sqrt(least(query.shape[-1])), -0.5, 4)
    match b.chance.choose("scores", "scores", "query", "both", "none"):
        case "scores":
            return scaled(b, b.op("MatMul", query, key), scale)
        case "query":
            query = scaled(b, query, scale)
        case "both":
            query, key = (scaled(b, each, math.sqrt(abs(scale))) for each in (query, key))
    return b.op("MatMul", query, key)


def _masked(b: Builder, scores: Tensor) -> Tensor:
    dtype, lowest = scores.dtype, float(np.finfo(scores.dtype).min)
    hidden = b.chance.choose(lowest, lowest, -np.inf, -10_000)
    shape = _mask_shape(b, scores.shape)

    def visible(sizes: list[int]) -> Array:
        """Which keys each query sees: causal, or random. Sometimes a whole row is hidden."""
        if len(sizes) > 1 and b.chance.happens(0.4):
            seen = np.tril(np.ones(sizes, bool), max(0, sizes[-1] - sizes[-2]))
        else:
            seen = b.chance.values.random(sizes) < 0.7
            seen[..., 0] = True
        if b.chance.happens(0.25):
            seen[(-1,) * (len(sizes) - 1)] = False
        return np.asarray(seen)

    match b.chance.choose("fed", "fed", "constant", "from ones", "Where", "bias"):
        case "fed":
            mask = b.feed(shape, lambda sizes: np.where(visible(sizes), 0, hidden), dtype)
        case "constant":
            mask = b.parameter(shape, lambda sizes: np.where(visible(sizes), 0, hidden), dtype)
        case "from ones":
            ones = b.cast(b.feed(shape, visible, np.int64), dtype)
            inverse = b.op("Sub", b.constant(1, dtype), ones)
            mask = b.op("Mul", inverse, b.constant(max(hidden, lowest), dtype))
        case "Where":
            condition = b.parameter(shape, visible, bool)
            return b.op("Where", condition, scores, b.constant(hidden, dtype), dtype=dtype)
        case _:
            mask = b.weights(shape, scores)
    return b.op("Add", scores, mask)


def _mask_shape(b: Builder, scores: Shape) -> Shape:
    *batch, queries, keys = scores
    of_padding = (*batch[:1], *(1,) * len(batch[1:]), 1, keys)
    usual = b.chance.choose(of_padding, (*of_padding[:-2], queries, keys), (queries, keys), scores)
    return b.chance.usually(usual, (keys,), (queries, 1), (1, *scores)[-5:])
