"""The standard attention operators, rotary embeddings, and the steps that all attention shares."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType
from epkit_graph.ir.half_constants import HALVES
from epkit_toolkit._decompositions.builder import Builder, Size, Tensor, product, require
from epkit_toolkit._decompositions.rules import Results, rewrites


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, token, head * element] to [batch, head, token, element]."""
    require(x.rank == 3 and heads > 0)
    batch, tokens, width = x.sizes
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def join_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, size = x.sizes
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def scaled(query: Tensor, scale: float) -> Tensor:
    """A scale of 0 stands for the usual one."""
    if scale:
        return query * scale
    return query / query.builder.number(query.size(-1), query.dtype).op("Sqrt")


@rewrites("Attention")
def _attention_on_halves(g: Builder, *inputs: Tensor | None, **attributes: Any) -> Results:
    """The specification's function body does the rest, but would round to halves at each step."""
    require(any(value.dtype in HALVES for value in g.node.reads()))
    return g.add("Attention", inputs, attributes, g.node.outputs)


@rewrites("RotaryEmbedding")
def _rotary_embedding(
    g: Builder,
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    size = heads.size(3)
    width = rotary_embedding_dim or size
    pairs = width // 2
    cos, sin = (
        (cache.take(positions) if positions else cache).slice(2, 0, pairs).unsqueeze(1)
        for cache in (cosines, sines)
    )
    if interleaved:
        real, imaginary = heads.slice(3, 0, width, 2), heads.slice(3, 1, width, 2)
    else:
        real, imaginary = heads.slice(3, 0, pairs), heads.slice(3, pairs, width)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        zipped = g.concat([part.unsqueeze(4) for part in parts], 4)
        parts = [zipped.reshape(*heads.sizes[:3], width)]
    y = g.concat(parts if width == size else [*parts, heads.slice(3, width)], 3)
    return y if x.rank == 4 else join_heads(y)


def positions_of_tokens(ids: Tensor, batch: Size, tokens: Size) -> Tensor:
    """As [batch, token]. A single id is the first token's, and the others count on from it."""
    g, steps = ids.builder, ids.builder.positions(tokens)
    ids = ids.cast(DataType.INT64)
    if ids.rank == 2:
        is_single = g.tensor([product(ids.sizes)]).equals(1)
        ids = ids.slice(1, 0, tokens) + is_single.where(steps, 0)
    else:
        ids = ids.reshape(1, 1) + steps
    return ids.op("Expand", [batch, tokens])


@rewrites("com.microsoft.RotaryEmbedding", widens=False)
def _microsoft_rotary_embedding(
    g: Builder,
    x: Tensor,
    ids: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
) -> Tensor:
    if x.rank == 3 and not num_heads:
        require(not rotary_embedding_dim and cosines.fixed_size(1))
        num_heads = x.fixed_size(2) // (2 * cosines.fixed_size(1))
    return x.op(
        "RotaryEmbedding",
        cosines,
        sines,
        positions_of_tokens(ids, x.size(0), x.size(-2)),
        interleaved=int(bool(interleaved)),
        num_heads=num_heads or None,
        rotary_embedding_dim=rotary_embedding_dim,
    )
