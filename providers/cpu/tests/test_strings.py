"""Operators on text, and counting n-grams."""

import numpy as np
import pytest
from cpu_testing import check_node, examples, run_node
from hypothesis import given, strategies as st

import epkit

TEXTS = np.array(["The  café, a b;cd", "", " x ", "naïve THE end."], object)


def test_concat_broadcasts():
    check_node("StringConcat", TEXTS[:, None], TEXTS)
    check_node("StringConcat", np.array("a", object), np.array("é", object))


@pytest.mark.parametrize("attributes", [{}, {"delimiter": "a"}, {"maxsplit": 1}])
def test_split(attributes):
    check_node("StringSplit", TEXTS[[0, 3]].reshape(2, 1), outputs=2, **attributes)


def test_the_normalizer_drops_whole_stopwords_and_keeps_accents():
    x = np.array([["The", "Café", "the end"]], object)
    [y] = run_node("StringNormalizer", x, stopwords=["THE"], case_change_action="UPPER")
    assert y.tolist() == [["CAFÉ", "THE END"]]


@pytest.mark.parametrize("pattern", [r"\w+ .*", r"[\pL ]+\.", r"[[:space:]]x\s|", r"(?i).*the.*"])
def test_patterns_are_re2(pattern):
    check_node("RegexFullMatch", TEXTS, pattern=pattern)


def test_a_pattern_cannot_take_exponential_time():
    assert not run_node("RegexFullMatch", np.array(["a" * 5000], object), pattern="(a*)*b")[0]


def test_a_bad_pattern_blames_the_model():
    with pytest.raises(epkit.InvalidModel, match="pattern"):
        run_node("RegexFullMatch", TEXTS, pattern="(")


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"\pL|\pL\pL", "mincharnum": 1},
        {"separators": [" ", "[,;]"], "mincharnum": 1},
        {"separators": [" +"], "mincharnum": 4},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(rule, mark):
    check_node("com.microsoft.Tokenizer", TEXTS.reshape(2, 2), mark=mark, pad_value="#", **rule)


@examples(40)
@given(st.data(), st.sampled_from(["TF", "IDF", "TFIDF"]), st.integers(0, 3), st.booleans())
def test_ngrams_agree_with_onnxruntime(data, mode, skips, strings):
    words = st.integers(0, 3)
    grams = [
        data.draw(st.lists(st.tuples(*[words] * n), unique=True, min_size=1)) for n in (1, 2, 3)
    ]
    pool = [word for same_length in grams for gram in same_length for word in gram]
    count = sum(map(len, grams))
    x = np.random.default_rng(count).integers(0, 5, (3, 12))
    shortest = data.draw(st.integers(1, 3))
    check_node(
        "TfIdfVectorizer",
        x.astype(str).astype(object) if strings else x,
        mode=mode,
        min_gram_length=shortest,
        max_gram_length=data.draw(st.integers(shortest, 3)),
        max_skip_count=skips,
        ngram_counts=[0, len(grams[0]), len(grams[0]) + 2 * len(grams[1])],
        ngram_indexes=list(range(count)),
        weights=[0.5 + index for index in range(count)],
        **({"pool_strings": list(map(str, pool))} if strings else {"pool_int64s": pool}),
    )
