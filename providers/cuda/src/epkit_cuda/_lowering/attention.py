"""The attention operators, and the rotary embedding that goes with them."""

from __future__ import annotations

import math

from epkit.sdk import DataType, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.attend import UNBOUNDED, Attention, EmptyRows, attend, attend_in_stages
from epkit_cuda._lowering.indexing import take
from epkit_cuda._lowering.movement import concatenate
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import attributes_of, broadcast_shape


def split_heads(tracer: Tracer, x: Term, heads: int) -> Tensor:
    """With the axes (batch, head, token, depth). A tensor of rank 4 has them already."""
    if len(x.shape) == 4:
        return tracer.realize(x)
    fits = len(x.shape) == 3 and heads > 0 and x.shape[2] % heads == 0
    expect(fits, f"shape {x.shape} cannot be split into {heads} heads")
    return tracer.shaped(x, (*x.shape[:2], heads, x.shape[2] // heads)).moved(2, 1)


def join_heads(tracer: Tracer, x: Term) -> Term:
    batch, heads, tokens, depth = x.shape
    return tracer.reshape(tracer.realize(x).moved(1, 2), (batch, tokens, heads * depth))


def with_past(tracer: Tracer, past: Term | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    expect(
        len(past.shape) == 4 and past.dtype is new.dtype, "the cache does not fit the new tokens"
    )
    return tracer.realize(concatenate(tracer, [past, new], 2))


def rotate(
    tracer: Tracer,
    x: Tensor,
    tables: tuple[Term, Term],
    positions: Term | None,
    interleaved: bool,
) -> Tensor:
    """Turn pairs of components of heads.

    Args:
        tables: The cosines and the sines, with the axes (position, pair).
        positions: With the axes (batch, token). Without them, the tables have those axes instead.
    """
    shapes = [table.shape for table in tables]
    fits = (
        shapes[0] == shapes[1]
        and len(shapes[0]) == (3 if positions is None else 2)
        and 2 * shapes[0][-1] <= x.shape[3]
    )
    expect(fits, f"angles of shapes {shapes} do not fit heads of shape {x.shape}")
    pairs = shapes[0][-1]
    if positions is None:
        batch, tokens, _ = shapes[0]
        angles = [tracer.reshape(table, (batch, 1, tokens, 1, pairs)) for table in tables]
    else:
        expect(len(positions.shape) == 2, "positions must have the axes (batch, token)")
        spread = tracer.shaped(positions, (positions.shape[0], 1, positions.shape[1], 1))
        angles = [take(tracer, table, spread, 0) for table in tables]

    def in_pairs(heads: Tensor) -> Tensor:
        """With the axes (batch, head, token, member of a pair, pair)."""
        *outer, step = heads.strides
        strides = (step, 2 * step) if interleaved else (pairs * step, step)
        return heads.view((*heads.shape[:3], 2, pairs), (*outer, *strides))

    own = in_pairs(x)
    partner, is_second = own.along(3, range(2)[::-1]), Coordinate((2, 1))
    turned = tracer.apply("{0} * {2} + ({4} ? {1} : -{1}) * {3}", own, partner, *angles, is_second)
    result = Tensor.new(x.dtype, x.shape, x.order)
    tracer.assign(in_pairs(result), turned)
    rest = range(2 * pairs, x.shape[3])
    tracer.assign(result.along(3, rest), x.along(3, rest))
    return result


def _beyond_float32(node: Node) -> str | None:
    if node.attributes.get("softmax_precision") == DataType.DOUBLE:
        return "the softmax is computed in float32"
    same = len({value.dtype for value in node.inputs[:3] if value}) == 1
    return None if same else "no kernel for values of another type than the keys"


@lowers("Attention", types=FLOATS, refuse=_beyond_float32)
def _attention(
    tracer: Tracer,
    node: Node,
    query: Term,
    key: Term,
    value: Term,
    mask: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    lengths: Term | None = None,
) -> list[Term | None]:
    attributes = node.attributes
    key_heads = attributes.get("kv_num_heads", 0)
    keys = with_past(tracer, past_key, split_heads(tracer, key, key_heads))
    values = with_past(tracer, past_value, split_heads(tracer, value, key_heads))
    if mask is not None and mask.shape and mask.shape[-1] < keys.shape[2]:
        margins = [*[(0, 0)] * (len(mask.shape) - 1), (0, keys.shape[2] - mask.shape[-1])]
        if mask.dtype is not DataType.BOOL:
            mask = tracer.cast(mask, query.dtype)
        hidden = Tensor.of(False if mask.dtype is DataType.BOOL else -math.inf, mask.dtype)
        mask = tracer.pad(mask, margins, hidden)
    left, right = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    attention = Attention(
        query=split_heads(tracer, query, attributes.get("q_num_heads", 0)),
        key=keys,
        value=values,
        scale=attributes.get("scale"),
        softcap=attributes["softcap"],
        mask=mask,
        first_position=0 if past_key is None else past_key.shape[2],
        lengths=lengths,
        left=UNBOUNDED if left < 0 else left,
        right=0 if attributes["is_causal"] else UNBOUNDED if right < 0 else right,
    )
    scores = None
    if node.output(3):
        stage = attributes["qk_matmul_output_mode"]
        expect(0 <= stage <= 3, f"qk_matmul_output_mode cannot be {stage}")
        result, stages = attend_in_stages(tracer, attention)
        scores = stages[stage]
    else:
        result = attend(tracer, attention)
    return [join_heads(tracer, result) if len(query.shape) == 3 else result, keys, values, scores]


@lowers("epkit.fused.Attention", types=FLOATS)
def _fused_attention(
    tracer: Tracer, node: Node, query: Term, key: Term, value: Term, mask: Term | None = None
) -> Term:
    """`key` is transposed, and all four operands broadcast."""
    scores = (*broadcast_shape(query.shape[:2], key.shape[:2]), query.shape[2], key.shape[3])
    *outer, queries, keys = broadcast_shape(scores, mask.shape if mask else ())
    batch = broadcast_shape(outer, value.shape[:2])
    attention = Attention(
        query=tracer.realize(query).broadcast((*batch, queries, query.shape[3])),
        key=tracer.realize(key).moved(2, 3).broadcast((*batch, keys, key.shape[2])),
        value=tracer.realize(value).broadcast((*batch, *value.shape[2:])),
        scale=node.attributes["scale"],
        mask=mask,
        empty_rows=EmptyRows.ZERO_EVEN_IF_NAN if node.attributes["zero_nans"] else EmptyRows.NAN,
    )
    return attend(tracer, attention)


@lowers("RotaryEmbedding", types=FLOATS)
def rotary_embedding(
    tracer: Tracer, node: Node, x: Term, cosines: Term, sines: Term, positions: Term | None = None
) -> Term:
    attributes = attributes_of(node)
    count, turned = attributes.get("num_heads", 0), attributes["rotary_embedding_dim"]
    if node.domain and not count and not turned and len(x.shape) == 3 and 0 not in cosines.shape:
        count = x.shape[2] // (2 * cosines.shape[-1])  # com.microsoft's heads then turn whole.
    heads = split_heads(tracer, x, count)
    pairs = (turned or heads.shape[3]) // 2
    expect(cosines.shape[-1:] == (pairs,), f"angles of {cosines.shape} are not for {pairs} pairs")
    result = rotate(tracer, heads, (cosines, sines), positions, bool(attributes["interleaved"]))
    return join_heads(tracer, result) if len(x.shape) == 3 else result
