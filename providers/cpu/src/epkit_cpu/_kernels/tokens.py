"""Kernels that hash, search or embed tokens."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary


class MurmurHash3(Unary):
    _: KW_ONLY
    positive: bool = True
    seed: int = 0


class HashNGrams(Kernel):
    """VarlenNGramHashMapping. Without `boundaries`, each row of `ids` is a sequence."""

    ids: Value
    multipliers: Value
    table_sizes: Value
    boundaries: Value | None = None
    past_ids: Value | None = None
    offsets: Value | None = None
    end_token: Value | None = None
    segments: Value | None = None
    past_segments: Value | None = None
    capture_counts: Value | None = None
    _: KW_ONLY
    max_ngram_size: int
    n_head_per_ngram: int
    pad_id: int
    reset_on_eos: bool = False
    state_update_capacity: int = 0


class NGramRepeatBlock(Kernel):
    ids: Value
    scores: Value
    _: KW_ONLY
    ngram_size: int


class BifurcationDetector(Kernel):
    source: Value
    current: Value
    last_match: Value
    predicted: Value | None = None
    _: KW_ONLY
    min_ngram_size: int = 1
    max_ngram_size: int = 3


class WordConvEmbedding(Kernel):
    words: Value
    filters: Value
    bias: Value
    table: Value
