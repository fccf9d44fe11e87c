"""The attention operators of the domain com.microsoft, which optimised transformers use."""

from __future__ import annotations

from epkit.sdk import Array, DataType, InvalidInput, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.attend import UNBOUNDED, Attention, attend
from epkit_cuda._lowering.attention import (
    join_heads,
    rotary_embedding,
    rotate,
    split_heads,
    with_past,
)
from epkit_cuda._lowering.caches import append
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.matmul import matmul
from epkit_cuda._lowering.movement import concatenate
from epkit_cuda._lowering.normalization import normalize
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import MAX_ELEMENTS, Term, Tracer
from epkit_toolkit import attributes_of


def _unusual_heads(node: Node, outputs: int) -> str | None:
    if not node.attributes["num_heads"]:
        return "num_heads is 0"
    return "no kernel gives its later outputs" if any(node.outputs[outputs:]) else None


def _unusual_mask(node: Node, position: int) -> str | None:
    mask = node.input(position)
    return (
        "only masks of rank 1 to 3 have a kernel" if mask and mask.rank not in (1, 2, 3) else None
    )


def _parts(tracer: Tracer, x: Term, *lengths: int) -> list[Tensor]:
    """Consecutive parts of the last axis."""
    expect(x.shape[-1:] == (sum(lengths),), f"shape {x.shape} has no parts of {lengths}")
    tensor, starts = tracer.realize(x), [sum(lengths[:index]) for index in range(len(lengths))]
    return [
        tensor.along(-1, range(at, at + size)) for at, size in zip(starts, lengths, strict=True)
    ]


def _hiding(tracer: Tracer, padding: Term, batch: int, keys: int, filler: float) -> Term | None:
    """What a padding mask adds to the scores.

    A mask of rank 1 has each batch's end, and may then have each one's start. Others have a flag
    for each key, or for each query and key.
    """
    if len(padding.shape) == 1:
        (size,) = padding.shape
        fits = size in (batch, 2 * batch, 3 * batch + 2)
        expect(fits, f"a mask of shape {padding.shape} does not fit a batch of {batch}")
        bounds = tracer.shaped(padding, (size, 1, 1, 1))
        ends = bounds.between(0, 0, batch)
        starts = bounds.between(0, batch, size) if size == 2 * batch else 0
        formula = "{1} <= {2} && {2} < {3} ? 0 : {0}"
        return tracer.apply(formula, filler, starts, Coordinate((keys,)), ends)
    if padding.shape in ((batch, 1), (1, 1)):
        return None  # One flag for all keys shifts a row's scores equally, which softmax ignores.
    outer, *rest = padding.shape
    spread = tracer.reshape(padding, (outer, *[1] * (3 - len(rest)), *rest))
    return tracer.apply("{1} > 0 ? 0 : {0}", filler, spread)


def _attend_with_padding(
    tracer: Tracer, node: Node, heads: list[Tensor], padding: Term | None, bias: Term | None
) -> Term:
    """`padding` says which keys to hide. `bias` is added to the scores."""
    query, key, value = heads
    filler = attributes_of(node)["mask_filter_value"]
    if hiding := padding and _hiding(tracer, padding, query.shape[0], key.shape[2], filler):
        # Every layer of an encoder has the same one.
        hiding = tracer.once((padding, filler), tracer.declared_as(hiding, query.dtype))
        bias = hiding if bias is None else add(tracer, hiding, bias)
    attention = Attention(
        query=query,
        key=key,
        value=value,
        scale=node.attributes.get("scale") or None,
        mask=bias,
        first_position=key.shape[2] - query.shape[2],
        right=0 if node.attributes.get("unidirectional") else UNBOUNDED,
    )
    return join_heads(tracer, attend(tracer, attention))


def _unusual_self_attention(node: Node) -> str | None:
    return _unusual_heads(node, 2) or _unusual_mask(node, 3)


@lowers("com.microsoft.Attention", types=FLOATS, refuse=_unusual_self_attention)
def _self_attention(
    tracer: Tracer,
    node: Node,
    x: Term,
    weights: Term,
    bias: Term | None = None,
    padding: Term | None = None,
    past: Term | None = None,
    score_bias: Term | None = None,
) -> list[Term | None]:
    expect(len(x.shape) == 3 and len(weights.shape) == 2, "the input or the weights' rank is wrong")
    projected = matmul(tracer, x, weights)
    projected = projected if bias is None else add(tracer, projected, bias)
    sizes = node.attributes.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    expect(len(sizes) == 3 and min(sizes) > 0, f"{sizes} are not three sizes")
    query, *cache = (
        split_heads(tracer, part, node.attributes["num_heads"])
        for part in _parts(tracer, projected, *sizes)
    )
    if past is not None:
        expect(len(past.shape) == 5 and past.shape[0] == 2, f"{past.shape} is no cache's shape")
        both = tracer.realize(past)
        halves = (tracer.shaped(both.along(0, range(at, at + 1)), past.shape[1:]) for at in (0, 1))
        cache = [with_past(tracer, *each) for each in zip(halves, cache, strict=True)]
    result = _attend_with_padding(tracer, node, [query, *cache], padding, score_bias)
    if node.output(1) is None:
        return [result]
    return [result, concatenate(tracer, [each.broadcast((1, *each.shape)) for each in cache], 0)]


def _unusual_multi_head(node: Node) -> str | None:
    return _unusual_heads(node, 3) or _unusual_mask(node, 4)


@lowers("com.microsoft.MultiHeadAttention", types=FLOATS, refuse=_unusual_multi_head)
def _multi_head_attention(
    tracer: Tracer,
    node: Node,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    bias: Term | None = None,
    padding: Term | None = None,
    score_bias: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
) -> list[Term]:
    heads = node.attributes["num_heads"]
    parts = _unpacked(tracer, query, key, value, heads)
    if bias is not None:
        widths = [
            part.shape[2] if len(part.shape) == 3 else heads * part.shape[3] for part in parts
        ]
        # Keys and values that come as heads are from a cache, and have their bias already.
        count = 1 if key and len(key.shape) == 4 else 3
        for index, own in enumerate(_parts(tracer, bias, *widths)[:count]):
            shape = (heads, 1, parts[index].shape[3]) if len(parts[index].shape) == 4 else own.shape
            parts[index] = add(tracer, parts[index], tracer.reshape(own, shape))
    queries, keys, values = (split_heads(tracer, part, heads) for part in parts)
    cache = [with_past(tracer, past_key, keys), with_past(tracer, past_value, values)]
    return [_attend_with_padding(tracer, node, [queries, *cache], padding, score_bias), *cache]


def _unpacked(
    tracer: Tracer, query: Term, key: Term | None, value: Term | None, heads: int
) -> list[Term]:
    """Queries, keys and values, each with the axes (batch, token, element) or split into heads."""

    def interleaved(x: Term, count: int) -> list[Tensor]:
        fits = len(x.shape) == 5 and x.shape[2:4] == (heads, count)
        expect(fits, f"shape {x.shape} does not pack {count} tensors of {heads} heads")
        packed, shape = tracer.realize(x), (*x.shape[:3], x.shape[4])
        parts = (packed.along(3, range(index, index + 1)) for index in range(count))
        return [tracer.shaped(part, shape).moved(2, 1) for part in parts]

    parts: list[Term]
    if key is None and len(query.shape) == 3:
        parts = [*_parts(tracer, query, *[query.shape[2] // 3] * 3)]
    elif key is None:
        parts = [*interleaved(query, 3)]
    else:
        parts = [query, *interleaved(key, 2)] if value is None else [query, key, value]
    shapes = [part.shape for part in parts]
    expect(all(len(shape) in (3, 4) for shape in shapes), f"shapes {shapes} are not of tokens")
    return parts


def _positions(tracer: Tracer, ids: Term, tokens: int) -> Term:
    """With the axes (batch, token). A single id is the first token's, and the others follow it."""
    if ids.shape in ((), (1,), (1, 1)):
        first = tracer.reshape(ids, (1, 1))
        return first if tokens == 1 else tracer.apply("{0} + {1}", first, Coordinate((tokens,)))
    fits = len(ids.shape) == 2 and ids.shape[1] >= tokens
    expect(fits, f"position ids of shape {ids.shape} do not fit the tokens")
    return tracer.realize(ids).between(1, 0, tokens)


@lowers("com.microsoft.RotaryEmbedding", types=FLOATS)
def _rotary_embedding(
    tracer: Tracer, node: Node, x: Term, ids: Term, cosines: Term, sines: Term
) -> Term:
    expect(len(x.shape) in (3, 4) and len(cosines.shape) == 2, "the operands' ranks are wrong")
    return rotary_embedding(tracer, node, x, cosines, sines, _positions(tracer, ids, x.shape[-2]))


def _unusual_grouping(node: Node) -> str | None:
    if not node.attributes["kv_num_heads"]:
        return "kv_num_heads is 0"
    if node.attributes.get("smooth_softmax", 0) > 0:
        return "no kernel for a smoothed softmax"
    if any(node.inputs[10:14]):
        return "no kernel for a bias, for sinks, or for a quantized cache"
    return _unusual_heads(node, 3)


@lowers(
    "com.microsoft.GroupQueryAttention",
    types=FLOATS,
    on_host=(6,),
    refuse=_unusual_grouping,
    caches={1: 3, 2: 4},
)
def _grouped_attention(
    tracer: Tracer,
    node: Node,
    query: Term,
    key: Term | None = None,
    value: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
    last_keys: Term | None = None,
    total: Array | None = None,
    cosines: Term | None = None,
    sines: Term | None = None,
    position_ids: Term | None = None,
    score_bias: None = None,
    sinks: None = None,
    key_scale: None = None,
    value_scale: None = None,
    query_norm: Term | None = None,
    key_norm: Term | None = None,
) -> list[Term]:
    """`last_keys` has the index of each batch's last valid key, and `total` the longest length."""
    if last_keys is None or total is None or total.size != 1 or len(query.shape) != 3:
        raise InvalidInput("it needs queries of rank 3, seqlens_k and total_sequence_length")
    attributes, (batch, tokens, hidden) = attributes_of(node), query.shape
    heads, key_heads = attributes["num_heads"], attributes["kv_num_heads"]
    if key is None or value is None:
        depth = hidden // (heads + 2 * key_heads)
        query, key, value = _parts(tracer, query, *(n * depth for n in (heads, *[key_heads] * 2)))
    queries = split_heads(tracer, query, heads)
    keys, values = (split_heads(tracer, each, key_heads) for each in (key, value))
    if query_norm or key_norm:
        queries = _normalized(tracer, node, queries, query_norm, "q_norm_epsilon")
        keys = _normalized(tracer, node, keys, key_norm, "k_norm_epsilon")

    # A prompt starts at 0 and may end in padding. Later tokens end at their batch's last key.
    is_prompt = total.item() == tokens
    # Every layer has the same lengths and places.
    ends = tracer.apply("{0} + 1", tracer.reshape(last_keys, (batch, 1)), dtype=DataType.INT64)
    lengths = tracer.once((last_keys, "lengths"), ends)
    formula = "{2}" if is_prompt else "{0} < {1} ? {3} : {0} - {1} + {2}"
    steps = tracer.apply(formula, lengths, tokens, Coordinate((tokens,)), MAX_ELEMENTS)
    places = tracer.once((last_keys, formula), steps)
    if attributes.get("do_rotary"):
        if cosines is None or sines is None:
            raise InvalidInput("do_rotary needs tables of cosines and sines")
        positions = tracer.realize(
            _positions(tracer, position_ids, tokens) if position_ids else places
        )
        interleaved = bool(attributes.get("rotary_interleaved"))
        queries, keys = (
            rotate(tracer, x, (cosines, sines), positions, interleaved) for x in (queries, keys)
        )

    keys, values = append(tracer, (past_key, past_value), (keys, values), places, total.item())
    window = attributes["local_window_size"]
    attention = Attention(
        query=queries,
        key=keys,
        value=values,
        scale=attributes.get("scale") or None,
        softcap=attributes["softcap"],
        lengths=None if is_prompt else lengths,
        left=window - 1 if window > 0 else UNBOUNDED,
        right=0,
    )
    return [join_heads(tracer, attend(tracer, attention)), keys, values]


def _normalized(
    tracer: Tracer, node: Node, heads: Tensor, weights: Term | None, own_epsilon: str
) -> Tensor:
    """Each head by its root mean square, with the tokens outermost, as they come."""
    expect(weights, "q_norm_weight and k_norm_weight must be given together")
    attributes = attributes_of(node)
    epsilon = attributes.get(own_epsilon, attributes["qk_norm_epsilon"])
    tokens = heads.moved(1, 2)
    normalized = normalize(tracer, tokens, weights, None, axis=3, epsilon=epsilon, centered=False)
    return tracer.realize(normalized.result).moved(2, 1)
