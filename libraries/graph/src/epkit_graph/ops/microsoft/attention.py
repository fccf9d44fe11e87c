"""com.microsoft's attention operators."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    real_type_of,
    shape_of,
    tensor,
)


def _per_token(node: Node, dtype: DataType | None) -> Types:
    """The first output, which has a row for each token of the first input."""
    tokens = (*(shape_of(node, 0) or ()), None, None)[:2]
    return [tensor(dtype, (*tokens, None))]


def _with_joint_cache(node: Node) -> Types:
    """Keys and values are cached in one tensor."""
    dtype = real_type_of(node, 2) if node.op_type == "QAttention" else dtype_of(node, 0)
    return [*_per_token(node, dtype), tensor(dtype, (None,) * 5)]


def _with_separate_caches(node: Node) -> Types:
    """The later outputs are the keys, the values and the scores."""
    dtype = dtype_of(node, 0)
    is_grouped = node.op_type == "GroupQueryAttention"  # Its caches may be quantized.
    cache = tensor((dtype_of(node, 3) if is_grouped else None) or dtype, (None,) * 4)
    return [*_per_token(node, dtype), cache, cache, tensor(dtype, (None,) * 4)]


def _without_scores(node: Node) -> Types:
    return _with_separate_caches(node)[:3]


_MASKED_HEADS = {
    "mask_filter_value": -10000.0,
    "num_heads": Kind.INT,
    "scale": Kind.FLOAT,
    "unidirectional": 0,
}
# rotary_embedding_dim matters only with do_rotary. onnxruntime's quantizer copies it to QAttention.
_PROJECTED_HEADS = {
    **_MASKED_HEADS,
    "qkv_hidden_sizes": Kind.INTS,
    "rotary_embedding_dim": Kind.INT,
}
_PROJECTED_FEATURES = {"do_rotary": 0, "past_present_share_buffer": 0}

SCHEMAS: Mapping[str, Schema] = {
    "Attention": Schema(
        "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
        _with_joint_cache,
        _PROJECTED_HEADS,
        required=("num_heads",),
        features=_PROJECTED_FEATURES,
    ),
    "DecoderMaskedMultiHeadAttention": Schema(
        "query key? value? mask_index? attention_bias? past_key? past_value? "
        "past_sequence_length? beam_width? cache_indirection? bias?",
        _with_separate_caches,
        {
            "mask_filter_value": -10000.0,
            "num_heads": Kind.INT,
            "output_qk": 0,
            "past_present_share_buffer": 0,
            "scale": Kind.FLOAT,
        },
        required=("num_heads",),
    ),
    "GroupQueryAttention": Schema(
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? "
        "sin_cache? position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? "
        "k_norm_weight? query_seqlens?",
        _with_separate_caches,
        {
            "do_rotary": 0,
            "kv_num_heads": Kind.INT,
            "local_window_size": -1,
            "num_heads": Kind.INT,
            "rotary_interleaved": 0,
            "scale": Kind.FLOAT,
            "smooth_softmax": -1,
            "softcap": 0.0,
            # This matters only for a quantized cache.
            "kv_cache_bit_width": Kind.INT,
            # These matter only with q_norm_weight and k_norm_weight.
            "k_norm_epsilon": Kind.FLOAT,
            "q_norm_epsilon": Kind.FLOAT,
            "qk_norm_epsilon": 1e-6,
        },
        required=("kv_num_heads", "num_heads"),
        features={
            "causal": 1,
            "k_quant_type": "NONE",
            "qk_output": 0,
            "sliding_window_cache": 0,
            "v_quant_type": "NONE",
        },
    ),
    "MRotaryEmbedding": Schema(
        "input position_ids cos_cache sin_cache",
        like_input,
        {
            "interleaved": 0,
            "is_packed_batching": 0,  # Every token has its positions, so this changes nothing.
            "mrope_layout": 0,
            "mrope_section": Kind.INTS,
            "num_heads": 0,
            "rotary_embedding_dim": 0,
            "scale": 1.0,
        },
        required=("mrope_section",),
    ),
    "MultiHeadAttention": Schema(
        "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
        "past_sequence_length? cache_indirection?",
        _with_separate_caches,
        _MASKED_HEADS,
        required=("num_heads",),
    ),
    "QAttention": Schema(
        "input weight bias input_scale weight_scale mask_index? input_zero_point? "
        "weight_zero_point? past?",
        _with_joint_cache,
        _PROJECTED_HEADS,
        required=("num_heads",),
        features=_PROJECTED_FEATURES,
    ),
    "RotaryEmbedding": Schema(
        "input position_ids cos_cache sin_cache",
        like_input,
        {"interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0},
        features={"is_packed_batching": 0, "scale": 1.0},
    ),
    "SparseAttention": Schema(
        "query key? value? past_key past_value block_row_indices block_col_indices "
        "total_sequence_length key_total_sequence_lengths cos_cache? sin_cache?",
        _without_scores,
        {
            "do_rotary": 0,
            "kv_num_heads": Kind.INT,
            "num_heads": Kind.INT,
            "rotary_interleaved": 0,
            "scale": Kind.FLOAT,
            "sparse_block_size": Kind.INT,
        },
        required=("kv_num_heads", "num_heads", "sparse_block_size"),
    ),
}
