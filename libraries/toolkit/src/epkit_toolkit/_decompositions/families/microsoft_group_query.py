"""com.microsoft's GroupQueryAttention.

No shape depends on `seqlens_k`. The caches keep their capacity, or grow to `total_sequence_length`,
and a mask hides the rows that are not in use. So a shared buffer needs one plan for all positions.
"""

from __future__ import annotations

import math

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, is_float, present, require
from epkit_toolkit._decompositions.families.attention import (
    join_heads,
    positions_of_tokens,
    scaled,
    split_heads,
)
from epkit_toolkit._decompositions.rules import Results, rewrites


@rewrites("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    g: Builder,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_sequence_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int,
    do_rotary: int,
    rotary_interleaved: int,
    local_window_size: int,
    smooth_softmax: int,
    softcap: float,
    qk_norm_epsilon: float,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    scale: float = 0,
    kv_cache_bit_width: int = 0,  # It matters only for a quantized cache.
) -> Results:
    require(not key_scale and not value_scale and (not past_key or is_float(past_key.dtype)))
    require(kv_num_heads > 0 and num_heads % kv_num_heads == 0 and softcap >= 0)
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, size = q.sizes
    if query_norm or key_norm:
        q = _normalized(q, present(query_norm), q_norm_epsilon, qk_norm_epsilon)
        k = _normalized(k, present(key_norm), k_norm_epsilon, qk_norm_epsilon)

    longest = total_sequence_length.cast(DataType.INT64).reshape(1)
    lengths = (last_keys.cast(DataType.INT64).reshape(batch, 1) + 1).checked(longest)
    # A first prompt is padded on the right, and so starts at zero.
    starts = longest.equals(tokens).where(0, lengths - tokens).checked(longest)
    places = starts + g.positions(tokens)
    if do_rotary:
        if position_ids:
            angles = positions_of_tokens(position_ids, batch, tokens)
        else:
            angles = places.op("Min", longest - 1)
        tables = present(cosines), present(sines)
        options = {
            "interleaved": int(bool(rotary_interleaved)),
            "rotary_embedding_dim": 2 * tables[0].fixed_size(1),
        }
        q = q.op("RotaryEmbedding", *tables, angles, **options)
        k = k.op("RotaryEmbedding", *tables, angles.slice(1, 0, k.size(2)), **options)

    capacity = g.max(longest, past_key.size(2)) if past_key else longest
    rows = g.positions(capacity)
    # A layer that shares another's cache brings no keys of its own.
    cached = g.tensor([k.size(2)]).equals(0).where(lengths, starts) if key else starts
    sources = _cache_sources(k, past_key, rows, cached)
    keys, values = _cache(k, past_key, sources), _cache(v, past_value, sources)

    # The queries that share a key head become the rows of one matrix.
    shared = batch, kv_num_heads, num_heads // kv_num_heads * tokens
    scores = scaled(q, scale).reshape(*shared, size) @ keys.transpose(0, 1, 3, 2)
    scores = scores.reshape(batch, num_heads, tokens, capacity)
    if softcap:
        scores = (scores / softcap).op("Tanh") * softcap
    if bias:
        scores = scores + bias.take(rows.op("Min", bias.size(3) - 1), 3)
    ends = (places + 1 if causal else lengths).unsqueeze(1, 3)
    visible = rows < ends.op("Min", lengths.unsqueeze(1, 3))
    if local_window_size > 0:
        visible = visible & (rows > ends - (local_window_size + 1))
    scores = visible.where(scores, -math.inf)

    if smooth_softmax == 1 and not sinks:
        sinks = g.constant([0], scores.dtype)
    weights = _weights(scores, sinks, may_hide_all=bool(bias) or local_window_size > 0)
    y = weights.reshape(*shared, capacity) @ values
    return join_heads(y.reshape(batch, num_heads, tokens, size)), keys, values


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, key_heads: int
) -> list[Tensor]:
    if key:
        return [
            split_heads(query, heads),
            *(split_heads(present(x), key_heads) for x in (key, value)),
        ]
    packed, values = split_heads(query, heads + 2 * key_heads), heads + key_heads
    return [packed.slice(1, 0, heads), packed.slice(1, heads, values), packed.slice(1, values)]


def _normalized(x: Tensor, weight: Tensor, epsilon: float | None, default: float) -> Tensor:
    return x.op("RMSNormalization", weight, epsilon=default if epsilon is None else epsilon)


def _cache_sources(new: Tensor, past: Tensor | None, rows: Tensor, cached: Tensor) -> Tensor:
    """For each [batch, head, row] of the present, an index into the new rows, zeros and the past.

    Rows that are not in use become zeros, since a weight of 0 would not hide a NaN in them.
    """
    batch, heads, fresh, _ = new.sizes
    lines = new.builder.positions(batch * heads).reshape(batch, heads, 1)
    zeros, offsets = batch * heads * fresh, rows - cached.unsqueeze(2)
    sources = (offsets < fresh).where(lines * fresh + offsets, zeros)
    return (offsets < 0).where(
        lines * past.size(2) + rows + (zeros + 1) if past else zeros, sources
    )


def _cache(new: Tensor, past: Tensor | None, sources: Tensor) -> Tensor:
    g, size = new.builder, new.size(3)
    parts = [new.reshape(-1, size), g.full([1, size], 0, new.dtype)]
    return g.concat([*parts, past.reshape(-1, size)] if past else parts, 0).take(sources)


def _weights(scores: Tensor, sinks: Tensor | None, *, may_hide_all: bool) -> Tensor:
    if sinks:
        return scores.pad(3, 1, 0, sinks.along(1, 4)).op("Softmax").slice(3, 1)
    weights = scores.op("Softmax")
    return scores.reduce("Max", 3).equals(-math.inf).where(0, weights) if may_hide_all else weights
