"""Scaled dot-product attention, whatever operator or pattern asks for it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from epkit.sdk import DataType
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import HALVES, HEAD_SIZES
from epkit_cuda._lowering.matmul import count_slices, matmul
from epkit_cuda._lowering.normalization import softmax
from epkit_cuda._lowering.reduce import reduce
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.tensors import Sizes, Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer

UNBOUNDED = 1 << 40
_TOKENS_OUTSIDE_HEADS = (0, 2, 1, 3)
_FEWEST_KEYS_IN_A_SLICE = 256  # One for each thread of a block that decodes.


class EmptyRows(enum.IntEnum):
    """The result for a query that sees no key. Numbered as in kernels/attention.cuh."""

    NAN = 0
    ZERO = 1
    ZERO_EVEN_IF_NAN = 2


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Operands have the axes (batch, head, token, depth). Query heads may share key heads.

    Attributes:
        mask: Added to the scores, or true where a key is visible. It broadcasts into the scores.
        first_position: Where the first query stands among the keys.
        lengths: For each batch, the number of valid keys. The queries then stand at their end.
        left: How many keys a query sees before its own position. Likewise `right`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None = None
    softcap: float = 0.0
    mask: Term | None = None
    first_position: int = 0
    lengths: Term | None = None
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    empty_rows: EmptyRows = EmptyRows.ZERO

    def __post_init__(self) -> None:
        query, key, value = shapes = self.query.shape, self.key.shape, self.value.shape
        fits = (
            len(query) == len(key) == len(value) == 4
            and key[:3] == value[:3]
            and (query[0], query[3]) == (key[0], key[3])
            and (query[1] % key[1] == 0 if key[1] else query[1] == 0)
        )
        expect(fits, f"queries, keys and values of shapes {shapes} do not fit together")
        expect(self.query.dtype is self.key.dtype is self.value.dtype, "the operands' types differ")

    @property
    def score_shape(self) -> Sizes:
        return (*self.query.shape[:3], self.key.shape[2])

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.query.shape[3] or 1) if self.scale is None else float(self.scale)


def attend(tracer: Tracer, attention: Attention) -> Term:
    depths = (attention.query.shape[3], attention.value.shape[3])
    if max(depths) > HEAD_SIZES[-1] or 0 in (*depths, *attention.score_shape):
        return attend_in_stages(tracer, attention)[0]

    query, key, value = map(tracer.rows, (attention.query, attention.key, attention.value))
    batch, heads, queries, keys = attention.score_shape
    depth, value_depth = query.shape[3], value.shape[3]
    head_size = next(size for size in HEAD_SIZES if size >= max(depth, value_depth))
    if queries > 1 and query.dtype in HALVES:
        kernel, per_block = kernels.attention_tensor(query.dtype, head_size), 64
    else:
        per_block = 1 if queries == 1 else 8
        kernel = kernels.attention_scalar(query.dtype, per_block, head_size)

    # Models join the heads next, which this layout makes free.
    result = Tensor.new(query.dtype, (batch, heads, queries, value_depth), _TOKENS_OUTSIDE_HEADS)
    lengths = tracer.dense(_lengths(tracer, attention)) if attention.lengths else None
    blocks = batch * heads * count_pieces(queries, per_block)
    slices = count_slices(tracer, blocks, keys, _FEWEST_KEYS_IN_A_SLICE)
    partial_shape = (batch, heads, queries, slices, value_depth + 2)
    partials = Tensor.new(DataType.FLOAT, partial_shape) if slices > 1 else None
    results: Argument = (
        (result, *result.strides[:3]),
        (heads, queries, value_depth, attention.empty_rows, slices, partials),
    )
    problem: Argument = (
        results,
        [(each, *each.strides[:3]) for each in (query, key, value)],
        _mask_argument(tracer, attention),
        lengths,
        (heads // key.shape[1], keys, depth),
        (attention.first_position, min(attention.left, UNBOUNDED), min(attention.right, UNBOUNDED)),
        (attention.factor, float(attention.softcap)),
    )
    tracer.launch(kernel, blocks * slices, [problem], partials or result)
    if partials:
        merge = kernels.attention_merge(query.dtype)
        blocks = count_pieces(result.size, merge.threads)
        tracer.launch(merge, blocks, [results, result.size], result)
    return result.along(3, range(depths[1]))


def attend_in_stages(tracer: Tracer, attention: Attention) -> tuple[Term, list[Tensor]]:
    """The result, and the scores: scaled, then capped, then masked, then as weights.

    For heads that are too large for the fused kernels, and for models that ask for the scores.
    """
    batch, heads, queries, keys = shape = attention.score_shape
    key_heads = attention.key.shape[1]
    stacked = (batch, key_heads, heads // max(key_heads, 1) * queries)
    query = tracer.reshape(attention.query, (*stacked, attention.query.shape[3]))
    products = tracer.reshape(matmul(tracer, query, attention.key.moved(2, 3)), shape)
    scaled = capped = tracer.dense(tracer.apply("{0} * {1}", products, attention.factor))
    if attention.softcap > 0:
        capped = tracer.dense(
            tracer.apply("{1} * tanhf({0} / {1})", scaled, float(attention.softcap))
        )

    masked: Term = capped
    if attention.mask is not None:
        mask = tracer.realize(attention.mask).broadcast(shape)
        formula = "{1} == -infinity() ? -infinity() : {0} + {1}"
        is_boolean = mask.dtype is DataType.BOOL
        masked = tracer.apply("{1} ? {0} : -infinity()" if is_boolean else formula, masked, mask)
    masked = tracer.dense(
        tracer.apply("{1} ? {0} : -infinity()", masked, _visible(tracer, attention))
    )

    weights: Term = softmax(tracer, masked, 3)
    if attention.empty_rows is EmptyRows.ZERO:
        largest = reduce(tracer, "Max", masked, [3])
        weights = tracer.apply("{1} == -infinity() ? 0 : {0}", weights, largest)
    elif attention.empty_rows is EmptyRows.ZERO_EVEN_IF_NAN:
        weights = tracer.apply("{0} != {0} ? 0 : {0}", weights)
    weights = tracer.dense(weights)
    mixed = matmul(tracer, tracer.reshape(weights, (*stacked, keys)), attention.value)
    result = tracer.reshape(mixed, (*shape[:3], attention.value.shape[3]))
    return result, [scaled, capped, masked, weights]


def _lengths(tracer: Tracer, attention: Attention) -> Term:
    assert attention.lengths is not None
    lengths = tracer.reshape(attention.lengths, (attention.query.shape[0], 1, 1, 1))
    return tracer.cast(lengths, DataType.INT64)


def _visible(tracer: Tracer, attention: Attention) -> Term:
    _, _, queries, keys = attention.score_shape
    end: Term = Tensor.of(keys, DataType.INT64)
    first: Term = Tensor.of(attention.first_position, DataType.INT64)
    if attention.lengths is not None:
        end = tracer.realize(_lengths(tracer, attention))
        first = tracer.apply("{0} - {1}", end, queries)
    key = Coordinate((keys,))
    ahead = tracer.apply("{1} - {0} - {2}", first, key, Coordinate((queries, 1)))
    reach = (Tensor.of(each, DataType.INT64) for each in (attention.left, attention.right))
    formula = "{0} < {1} && -{2} <= {3} && {2} <= {4}"
    return tracer.apply(formula, key, end, ahead, *reach, dtype=DataType.BOOL)


def _mask_argument(tracer: Tracer, attention: Attention) -> Argument:
    if attention.mask is None:
        return None, (0, 0, 0, 0), False
    is_boolean = attention.mask.dtype is DataType.BOOL
    mask = attention.mask if is_boolean else tracer.cast(attention.mask, attention.query.dtype)
    spread = tracer.realize(mask).broadcast(attention.score_shape)
    return spread, spread.strides, is_boolean
