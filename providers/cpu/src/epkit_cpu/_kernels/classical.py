"""The kernels of ai.onnx.ml, and counting n-grams."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Array, Value
from epkit_cpu._kernel import Kernel, Unary, Variadic


class AsRows(Unary):
    """The input as a matrix."""


class ArrayFeatureExtractor(Unary):
    indices: Value


class FeatureVectorizer(Kernel):
    parts: Variadic
    _: KW_ONLY
    inputdimensions: Sequence[int] = ()


class Normalizer(Unary):
    _: KW_ONLY
    norm: str = "MAX"


class Lookup(Unary):
    """`table` has an entry for each key, and a last one for elements that match no key."""

    table: Value
    _: KW_ONLY
    keys: Array


class OneHotEncoder(Unary):
    _: KW_ONLY
    categories: Array
    zeros: bool = True


class TfIdfVectorizer(Unary):
    _: KW_ONLY
    pool: Array
    mode: str
    min_gram_length: int
    max_gram_length: int
    max_skip_count: int
    ngram_counts: Sequence[int]
    ngram_indexes: Sequence[int]
    weights: Sequence[float] = ()

    ignores = ("pool_int64s", "pool_strings")


class TreeEnsemble(Unary):
    """The arrays up to `missing_is_true` have an entry for each branch node."""

    _: KW_ONLY
    tests: Array
    features: Array
    splits: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: Array
    roots: Array
    leaves: int
    vote_leaves: Array
    vote_targets: Array
    vote_weights: Array
    targets: int
    base: Sequence[float] = ()
    aggregate: str = "SUM"


class Forest(TreeEnsemble): ...


class ForestOfDoubles(TreeEnsemble): ...


class SupportKernel(Unary):
    """The kernel function of a support vector machine, of each row and each support vector."""

    vectors: Value
    _: KW_ONLY
    kernel_type: str
    gamma: float
    offset: float
    degree: float


class PairDecisions(Unary):
    """A decision value for each pair of classes, and the votes for each class."""

    _: KW_ONLY
    starts: Sequence[int]
    coefficients: Sequence[float]
    rho: Sequence[float]


class PairProbabilities(Unary):
    """The probability of each class, from the decision values of `PairDecisions`."""

    _: KW_ONLY
    classes: int
    prob_a: Sequence[float]
    prob_b: Sequence[float]


class PairScores(Unary):
    """The scores of two classes, which add up to `total`, from that of the second."""

    _: KW_ONLY
    total: float


class TransformScores(Unary):
    _: KW_ONLY
    post_transform: str


class BestLabel(Kernel):
    scores: Value
    labels: Value


class ZipMap(Kernel):
    scores: Value
    labels: Value
