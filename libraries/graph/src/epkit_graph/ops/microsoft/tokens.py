"""com.microsoft's operators on sequences of tokens."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    RECURRENCE,
    Kind,
    Schema,
    Types,
    dtype_of,
    lstm_types,
    shape_of,
    size_of,
    tensor,
)


def _bifurcation_types(node: Node) -> Types:
    return [tensor(DataType.INT64, (None,)), tensor(DataType.INT64, shape_of(node, 2))]


def _path_types(node: Node) -> Types:
    return [tensor(DataType.INT32, (2, None))]


def _murmur_types(node: Node) -> Types:
    dtype = DataType.UINT32 if node.attributes.get("positive", 1) else DataType.INT32
    return [tensor(dtype, shape_of(node, 0))]


def _ngram_hash_types(node: Node) -> Types:
    """The hashes, and the ids for the next run."""
    dtype, batch = dtype_of(node, 0), size_of(node, 0, 0)
    return [
        tensor(dtype, (batch, size_of(node, 0, 1), size_of(node, 2, 0))),
        tensor(dtype, (batch, None)),
    ]


def _packed_ngram_hash_types(node: Node) -> Types:
    """The hashes, the ids and the segments for the next run, and the ids after single tokens."""
    dtype = dtype_of(node, 0)
    return [
        tensor(dtype, (size_of(node, 0, 0), size_of(node, 2, 0))),
        tensor(dtype, (None, None)),
        tensor(DataType.INT32, (None, None)),
        tensor(dtype, (None, None, None)),
    ]


def _score_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 1), shape_of(node, 1))]


def _word_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 1), (size_of(node, 0, 0), size_of(node, 1, 0)))]


_NGRAM_REQUIRED = ("max_ngram_size", "n_head_per_ngram", "pad_id")
_NGRAM_HASH = {**dict.fromkeys(_NGRAM_REQUIRED, Kind.INT), "reset_on_eos": 0}

SCHEMAS: Mapping[str, Schema] = {
    "AttnLSTM": Schema(
        "X W R B? sequence_lens? initial_h? initial_c? P? QW? MW? V? M? memory_seq_lens? AW?",
        lstm_types,
        RECURRENCE,
    ),
    "BifurcationDetector": Schema(
        "src_tokens cur_tokens prev_suffix_match_idx pred_tokens?",
        _bifurcation_types,
        {"max_ngram_size": 3, "min_ngram_size": 1},
    ),
    "DynamicTimeWarping": Schema("input", _path_types),
    "MurmurHash3": Schema("X", _murmur_types, {"positive": 1, "seed": 0}),
    "NGramHashMapping": Schema(
        "input_ids multipliers vocab_sizes past_ids? head_offsets? eos_token_id? segment_ids?",
        _ngram_hash_types,
        _NGRAM_HASH,
        required=_NGRAM_REQUIRED,
    ),
    "NGramRepeatBlock": Schema(
        "input_ids scores", _score_types, {"ngram_size": Kind.INT}, required=("ngram_size",)
    ),
    "VarlenNGramHashMapping": Schema(
        "input_ids multipliers vocab_sizes cumulative_sequence_length past_ids? head_offsets? "
        "eos_token_id? segment_ids? past_segment_ids? capture_count?",
        _packed_ngram_hash_types,
        {**_NGRAM_HASH, "state_update_capacity": 0},
        required=_NGRAM_REQUIRED,
    ),
    "WordConvEmbedding": Schema(
        "Sequence W B C",
        _word_types,
        dict.fromkeys(("char_embedding_size", "conv_window_size", "embedding_size"), Kind.INT),
    ),
}
