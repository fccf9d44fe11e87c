"""com.microsoft's MultiHeadAttention and Attention, with caches that grow."""

from __future__ import annotations

import math
from collections.abc import Sequence

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Size, Tensor, present, require
from epkit_toolkit._decompositions.families.attention import join_heads, scaled, split_heads
from epkit_toolkit._decompositions.rules import Results, rewrites


@rewrites("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float,
    unidirectional: int,
    scale: float = 0,
) -> Results:
    parts = _parts(query, key, value, num_heads)
    if bias:
        start: Size = 0
        # Keys and values of rank 4 come from a cache, and have their bias already.
        for index, part in enumerate(parts[:1] if key and key.rank == 4 else parts):
            end = start + num_heads * part.size(3)
            parts[index] = part + bias.slice(0, start, end).reshape(num_heads, 1, part.size(3))
            start = end
    pasts = (past_key, present(past_value)) if past_key else None
    return _attend(parts, pasts, mask, score_bias, mask_filter_value, unidirectional, scale)


@rewrites("com.microsoft.Attention")
def _attention(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float,
    unidirectional: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    rotary_embedding_dim: int = 0,  # It matters only with do_rotary.
) -> Results:
    projected = x @ weights + bias if bias else x @ weights
    parts = _side_by_side(projected, num_heads, qkv_hidden_sizes)
    pasts = (past.take(0), past.take(1)) if past else None
    y, *caches = _attend(parts, pasts, mask, score_bias, mask_filter_value, unidirectional, scale)
    return y, g.concat([cache.unsqueeze(0) for cache in caches], 0)


def _parts(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Queries, keys and values as [batch, head, token, element], however they are packed."""
    if not key:
        return _side_by_side(query, heads, ()) if query.rank == 3 else _interleaved(query, 3)
    if not value:
        return [split_heads(query, heads), *_interleaved(key, 2)]
    return [x if x.rank == 4 else split_heads(x, heads) for x in (query, key, value)]


def _side_by_side(x: Tensor, heads: int, widths: Sequence[int]) -> list[Tensor]:
    require(len(widths) in (0, 3))
    third = x.size(2) // 3
    first, second, _ = widths or (third, third, third)
    parts = x.slice(2, 0, first), x.slice(2, first, first + second), x.slice(2, first + second)
    return [split_heads(part, heads) for part in parts]


def _interleaved(x: Tensor, count: int) -> list[Tensor]:
    require(x.rank == 5 and x.known_size(3) in (count, None))
    return [x.take(index, 3).transpose(0, 2, 1, 3) for index in range(count)]


def _attend(
    parts: Sequence[Tensor],
    pasts: Sequence[Tensor] | None,
    mask: Tensor | None,
    bias: Tensor | None,
    penalty: float,
    causal: int,
    scale: float,
) -> list[Tensor]:
    """The result, and the present keys and values."""
    q, k, v = parts
    g = q.builder
    if pasts:
        k, v = (g.concat([past, new], 2) for past, new in zip(pasts, (k, v), strict=True))
    scores = scaled(q, scale) @ k.transpose(0, 1, 3, 2)
    keys = g.positions(k.size(2))
    if mask:
        penalties = _hidden(mask, q.size(0), keys).where(g.constant(penalty, q.dtype), 0)
        bias = penalties + bias if bias else penalties
    if bias:
        scores = scores + bias
    if causal:
        last = q.positions(2) + (pasts[0].size(2) if pasts else 0)
        is_later = (keys > last) & (g.tensor([q.size(2)]) > 1)
        scores = is_later.where(-math.inf, scores)
    return [join_heads(scores.op("Softmax") @ v), k, v]


def _hidden(mask: Tensor, batch: Size, keys: Tensor) -> Tensor:
    """What a padding mask in any of its forms hides, shaped to broadcast over the scores."""
    g = mask.builder
    require(1 <= mask.rank <= 3)
    if mask.rank == 3:
        return (mask < 1).unsqueeze(1)
    if mask.rank == 2:  # One flag for all keys changes no weight.
        return ((mask < 1) & (g.tensor([mask.size(1)]) > 1)).unsqueeze(1, 2)
    bounds = mask.cast(DataType.INT64)
    ends, starts = bounds.slice(0, 0, batch), bounds.slice(0, mask.size(0) - batch)
    starts = g.tensor([mask.size(0)]).equals(2 * batch).where(starts, 0)
    return (keys < starts.along(0, 4)) | ~(keys < ends.along(0, 4))
