"""Attention, and the rotary embedding."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Unary
from epkit_cpu._kernels.matmul import Reducible

_IN_ORDER = (0, 1, 2, 3)


class Attend(Reducible):
    """`softmax(query @ key.T * scale + mask) @ value`.

    Each `*_perm` stands for a Transpose that the kernel has absorbed. Those of the inputs lead to
    [batch, head, row, element].
    """

    query: Value
    key: Value
    value: Value
    mask: Value | None = None
    _: KW_ONLY
    scale: float
    zero_nans: bool = False
    query_perm: Sequence[int] = _IN_ORDER
    key_perm: Sequence[int] = _IN_ORDER
    value_perm: Sequence[int] = _IN_ORDER
    output_perm: Sequence[int] = _IN_ORDER


class Attention(Reducible):
    query: Value
    key: Value
    value: Value
    mask: Value | None = None
    past_key: Value | None = None
    past_value: Value | None = None
    key_lengths: Value | None = None
    _: KW_ONLY
    q_num_heads: int = 0
    kv_num_heads: int = 0
    scale: float | None = None
    softcap: float = 0.0
    is_causal: bool = False
    left_window_size: int = -1
    right_window_size: int = -1
    qk_matmul_output_mode: int = 0

    ignores = ("softmax_precision",)


class MultiHeadAttention(Reducible):
    """If `projected`, `query` holds the keys and values too, and `past_key` the past values.

    With `past_length`, the caches have room to spare, and only then do the beams' operands count.
    """

    query: Value
    key: Value | None = None
    value: Value | None = None
    bias: Value | None = None
    key_mask: Value | None = None
    score_bias: Value | None = None
    past_key: Value | None = None
    past_value: Value | None = None
    past_length: Value | None = None
    beam_sources: Value | None = None
    beam_width: Value | None = None
    _: KW_ONLY
    num_heads: int
    scale: float = 0.0
    unidirectional: bool = False
    mask_filter_value: float = -10000.0
    projected: bool = False
    qkv_hidden_sizes: Sequence[int] = ()


class GroupQueryAttention(Reducible):
    """It has the operands of com.microsoft's operator, and then SparseAttention's layouts.

    Each attribute that may be `None` turns on a feature, and the operands that belong to it.
    """

    query: Value
    key: Value | None
    value: Value | None
    past_key: Value | None
    past_value: Value | None
    last_keys: Value
    total_length: Value
    cosines: Value | None = None
    sines: Value | None = None
    positions: Value | None = None
    score_bias: Value | None = None
    sinks: Value | None = None
    key_scale: Value | None = None
    value_scale: Value | None = None
    query_norm_weight: Value | None = None
    key_norm_weight: Value | None = None
    query_lengths: Value | None = None
    block_rows: Value | None = None
    block_columns: Value | None = None
    _: KW_ONLY
    num_heads: int
    kv_num_heads: int
    scale: float = 0.0
    softcap: float = 0.0
    causal: bool = True
    local_window_size: int = -1
    smooth_softmax: int = 0
    do_rotary: bool = False
    rotary_interleaved: bool = False
    sliding_window_cache: bool | None = None
    kv_cache_bit_width: int | None = None
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None
    qk_output: int | None = None
    sparse_block_size: int | None = None


class RotaryEmbedding(Unary):
    """With `from_start`, a single position is that of the first token, as in com.microsoft."""

    cosines: Value
    sines: Value
    positions: Value | None = None
    _: KW_ONLY
    num_heads: int = 0
    rotary_embedding_dim: int = 0
    interleaved: bool = False
    from_start: bool = False


class MRotaryEmbedding(Unary):
    positions: Value
    cosines: Value
    sines: Value
    _: KW_ONLY
    mrope_section: Sequence[int]
    mrope_layout: int = 0
    num_heads: int = 0
    rotary_embedding_dim: int = 0
    interleaved: bool = False
    scale: float = 1.0
