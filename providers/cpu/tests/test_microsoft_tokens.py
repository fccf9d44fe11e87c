"""com.microsoft's operators on sequences of tokens, against onnxruntime."""

import numpy as np
import pytest
from cpu_testing import assert_same, examples, normal
from hypothesis import given, strategies as st
from microsoft_testing import assert_fails, check, run
from quantized_testing import codes


def tokens(*shape, below=4, seed=0, dtype=np.int64):
    return (codes(*shape, seed=seed) % below).astype(dtype)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("seed", [0, -42])
@pytest.mark.parametrize(
    "x",
    [
        *(tokens(2, 3, below=200, dtype=dtype) * 9999991 for dtype in "iIlL"),
        *(normal(5, dtype=dtype) for dtype in "fd"),
        np.array(["", "a", "ab", "abc", "abcd", "größer als zwölf"], object),
    ],
)
def test_murmur_hash(x, seed, positive):
    check("MurmurHash3", x, seed=seed, positive=positive)


@pytest.mark.parametrize("size", [1, 2, 3, 12, 13, 20])
def test_blocking_repeated_ngrams(size):
    check("NGramRepeatBlock", tokens(3, 12), normal(3, 5), ngram_size=size)


@examples(100)
@given(st.data(), st.integers(1, 3), st.integers(0, 2), st.booleans())
def test_bifurcation(data, shortest, more, predicts):
    def draw(least, most):
        return np.int64(data.draw(st.lists(st.integers(0, 2), min_size=least, max_size=most)))

    source, current = draw(1, 9), draw(1, 4)
    start = data.draw(st.integers(0, len(source)))
    count = len(source) - start + 1
    inputs = source, current, start, draw(count, count) if predicts else None
    sizes = {"min_ngram_size": shortest, "max_ngram_size": shortest + more}
    check("BifurcationDetector", *inputs, outputs=2, **sizes)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (7, 19), (1, 19, 7)])
def test_time_warping(shape):
    check("DynamicTimeWarping", normal(*shape))
    check("DynamicTimeWarping", np.zeros(shape, np.float32))


def test_time_warping_finds_the_cheapest_path_after_a_tie():
    (path,) = run("DynamicTimeWarping", np.float32([[0, 0], [5, 0]]))
    assert_same(path, np.int32([[0, 0, 1], [0, 1, 1]]))


@pytest.mark.parametrize("cost", [np.nan, np.inf])
def test_time_warping_goes_from_corner_to_corner_at_any_cost(cost):
    (path,) = run("DynamicTimeWarping", np.full((3, 4), cost, np.float32))
    assert (path[:, 0].tolist(), path[:, -1].tolist()) == ([0, 0], [2, 3])


def hash_tables(size, dtype):
    """Multipliers that overflow, and the size of each of two heads' tables."""
    generator = np.random.default_rng(size)
    multipliers = generator.integers(0, np.iinfo(dtype).max, size + 1, dtype)
    return multipliers, generator.integers(1, 1000, 2 * (size - 1), dtype)


@examples(150)
@given(st.data(), st.sampled_from([np.int32, np.int64]), st.integers(2, 4), st.integers(0, 1))
def test_ngram_hashes(data, dtype, size, reset):
    def perhaps(value):
        return value if data.draw(st.booleans()) else None

    shape, seed = (2, data.draw(st.sampled_from([0, 1, 2, 9]))), data.draw(st.integers(0, 9))
    check(
        "NGramHashMapping",
        tokens(*shape, seed=seed, dtype=dtype),
        *hash_tables(size, dtype),
        perhaps(tokens(2, size - 1, seed=seed + 1, dtype=dtype)),
        perhaps(np.arange(2 * (size - 1), dtype=dtype) * 1000),
        perhaps(dtype(2)),
        perhaps(tokens(*shape, below=2, seed=seed + 2, dtype=np.int32)),
        max_ngram_size=size,
        n_head_per_ngram=2,
        pad_id=3,
        reset_on_eos=reset,
        outputs=2,
    )


@examples(150)
@given(st.data(), st.sampled_from([np.int32, np.int64]), st.integers(2, 4), st.integers(0, 1))
def test_packed_ngram_hashes(data, dtype, size, reset):
    def perhaps(value):
        return value if data.draw(st.booleans()) else None

    seed, capacity = data.draw(st.integers(0, 9)), data.draw(st.sampled_from([0, 3]))
    segments = perhaps(tokens(12, below=2, seed=seed + 2, dtype=np.int32))
    past_segments = perhaps(tokens(3, size - 1, below=2, seed=seed + 3, dtype=np.int32))
    check(
        "VarlenNGramHashMapping",
        tokens(12, seed=seed, dtype=dtype),
        *hash_tables(size, dtype),
        np.int32([0, 1, 10, 12]),
        perhaps(tokens(3, size - 1, seed=seed + 1, dtype=dtype)),
        perhaps(np.arange(2 * (size - 1), dtype=dtype) * 1000),
        perhaps(dtype(2)),
        segments,
        None if segments is None else past_segments,
        tokens(3, below=6, seed=seed, dtype=np.int32) - 1 if capacity else None,
        max_ngram_size=size,
        n_head_per_ngram=2,
        pad_id=3,
        reset_on_eos=reset,
        state_update_capacity=capacity,
        outputs=2 if segments is None else 4,
    )


WORDS = np.int32([[1, 2, 3, 4, 5], [4, 0, 0, 0, 0], [0, 0, 0, 0, 0], [5, 3, 1, 0, 0]])
WORD_WEIGHTS = normal(7, 1, 2, 3) / 2, normal(7), normal(6, 3)


@pytest.mark.parametrize(
    "sizes", [{}, {"embedding_size": 7, "conv_window_size": 2, "char_embedding_size": 3}]
)
def test_word_embedding(sizes):
    spelt = WORDS.any(axis=1)
    (expected,) = check(
        "WordConvEmbedding", WORDS[spelt], *WORD_WEIGHTS, **sizes, constant=[1, 2, 3]
    )
    # onnxruntime leaves an empty word's row unwritten.
    (actual,) = run("WordConvEmbedding", WORDS, *WORD_WEIGHTS, **sizes)
    assert_same(actual[spelt], expected)
    assert not actual[~spelt].any()


def attention_lstm_inputs(directions=1, *, everything=False):
    steps, batch, features, hidden, depth, units = 5, 3, 4, 6, 7, 9
    attended = 2 if everything else depth

    def optional(value):
        return value if everything else None

    return [
        normal(steps, batch, features),
        normal(directions, 4 * hidden, features + attended) / 2,
        normal(directions, 4 * hidden, hidden, seed=1) / 2,
        optional(normal(directions, 8 * hidden)),
        optional(np.int32([5, 2, 4])),
        optional(normal(directions, batch, hidden)),
        optional(normal(directions, batch, hidden, seed=1)),
        optional(normal(directions, 3 * hidden)),
        normal(directions, hidden, units),
        normal(directions, depth, units),
        normal(directions, units),
        normal(batch, 8, depth),
        optional(np.int32([3, 8, 1])),
        optional(normal(directions, hidden + depth, attended)),
    ]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("options", [{}, {"clip": 0.8}, {"input_forget": 1}])
def test_attention_lstm(direction, everything, options):
    inputs = attention_lstm_inputs(1 + (direction == "bidirectional"), everything=everything)
    check("AttnLSTM", *inputs, hidden_size=6, direction=direction, outputs=3, **options)


@pytest.mark.parametrize(
    ("index", "value", "cause"),
    [
        (1, normal(1, 24, 5), "W has 5 columns"),
        (4, np.int32([5, 6, 1]), "sequence length 6"),
        (4, np.int32([5]), "sequence lengths"),
        (8, normal(1, 5, 9), "QW must have"),
        (9, normal(1, 7, 8), "MW must have"),
        (11, normal(2, 8, 7), "each of 3 items"),
        (11, None, "use ONNX's LSTM"),
        (12, np.int32([3, 9, 1]), "memory length 9"),
        (13, normal(1, 12, 2), "AW must have"),
    ],
)
def test_bad_attention_lstm(index, value, cause):
    inputs = attention_lstm_inputs(everything=True)
    inputs[index] = value
    assert_fails(cause, "AttnLSTM", *inputs, hidden_size=6)


HASH = {"max_ngram_size": 2, "n_head_per_ngram": 2, "pad_id": 0}
TABLES = hash_tables(2, np.int64)
PACKED = tokens(5), *TABLES


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "cause"),
    [
        ("MurmurHash3", (normal(2, dtype=np.float16),), {}, "cast them"),
        ("NGramRepeatBlock", ([[7, 7]], normal(1, 5)), {"ngram_size": 2}, "token 7"),
        ("NGramRepeatBlock", ([[-1, -1]], normal(1, 5)), {"ngram_size": 2}, "token -1"),
        ("NGramRepeatBlock", (tokens(2, 3), normal(1, 5)), {"ngram_size": 2}, "one batch"),
        ("NGramRepeatBlock", (tokens(1, 3), normal(1, 5)), {"ngram_size": 0}, "positive"),
        ("BifurcationDetector", ([1, 2], [1], 3, [1]), {}, "2 source tokens"),
        ("BifurcationDetector", ([1, 2], [1], 0, [1]), {}, "expected 3 predicted"),
        ("BifurcationDetector", (1, [1], 0), {}, "must be a vector"),
        ("BifurcationDetector", ([1], [1], 0), {"min_ngram_size": 4}, "from 4 to 3"),
        ("DynamicTimeWarping", (normal(2, 3, 3),), {}, "one matrix"),
        ("NGramHashMapping", PACKED, HASH, "must be a matrix"),
        ("NGramHashMapping", (tokens(1, 5), [3], TABLES[1]), HASH, "2 multipliers"),
        ("NGramHashMapping", (tokens(1, 5), TABLES[0], [7, 0]), HASH, "positive"),
        ("NGramHashMapping", (tokens(1, 5), TABLES[0], [7]), HASH, "vocab_sizes must have"),
        ("NGramHashMapping", (tokens(1, 5), *TABLES, tokens(2, 1)), HASH, "past_ids must have"),
        ("VarlenNGramHashMapping", (*PACKED, np.int32([0, 6])), HASH, "from 0 to 5"),
        ("VarlenNGramHashMapping", (*PACKED, np.int32([0, 7, 5])), HASH, "rise strictly"),
        ("VarlenNGramHashMapping", (*PACKED, np.int32([0, 5])), HASH | {"outputs": 3}, "need seg"),
        ("WordConvEmbedding", (WORDS + 1, *WORD_WEIGHTS), {}, "character 6"),
        ("WordConvEmbedding", (WORDS[:, :1], *WORD_WEIGHTS), {}, "window of 2"),
        ("WordConvEmbedding", (WORDS, *WORD_WEIGHTS), {"embedding_size": 8}, "W must have"),
        ("WordConvEmbedding", (WORDS, *WORD_WEIGHTS[:2], normal(6, 4)), {}, "do not fit"),
    ],
)
def test_bad_input(op_type, inputs, options, cause):
    assert_fails(cause, op_type, *inputs, **options)
