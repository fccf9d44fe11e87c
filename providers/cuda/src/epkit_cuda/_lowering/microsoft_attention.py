"""The attention operators of the domain com.microsoft, which optimised transformers use."""

from __future__ import annotations

from epkit.sdk import Array, DataType, InvalidInput, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.attend import UNBOUNDED, Attention, attend
from epkit_cuda._lowering.attention import join_heads, rotate, split_heads, with_past
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.indexing import take
from epkit_cuda._lowering.matmul import matmul
from epkit_cuda._lowering.movement import concatenate
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.codegen import Scatter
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
    return "only masks of rank 2 or 3 have a kernel" if mask and mask.rank not in (2, 3) else None


def _parts(tracer: Tracer, x: Term, *lengths: int) -> list[Tensor]:
    """Consecutive parts of the last axis."""
    expect(x.shape[-1:] == (sum(lengths),), f"shape {x.shape} has no parts of {lengths}")
    tensor, starts = tracer.realize(x), [sum(lengths[:index]) for index in range(len(lengths))]
    return [
        tensor.along(-1, range(at, at + size)) for at, size in zip(starts, lengths, strict=True)
    ]


def _attend_with_padding(
    tracer: Tracer, node: Node, heads: list[Tensor], padding: Term | None, bias: Term | None
) -> Term:
    """`padding` is zero for the keys to hide. `bias` is added to the scores."""
    query, key, value = heads
    # A mask with one flag for all keys shifts a row's scores equally, which softmax ignores.
    if padding is not None and padding.shape not in ((query.shape[0], 1), (1, 1)):
        batch, *rest = padding.shape
        spread = tracer.reshape(padding, (batch, *[1] * (3 - len(rest)), *rest))
        filler = attributes_of(node)["mask_filter_value"]
        hiding = tracer.apply("{0} > 0 ? 0 : {1}", spread, filler, dtype=query.dtype)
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
    ranks = [value and value.rank for value in node.inputs[:3]]
    if ranks != [3, 3, 3]:
        return "only separate queries, keys and values of rank 3 have a kernel"
    return _unusual_heads(node, 3) or _unusual_mask(node, 4)


@lowers("com.microsoft.MultiHeadAttention", types=FLOATS, refuse=_unusual_multi_head)
def _multi_head_attention(
    tracer: Tracer,
    node: Node,
    query: Term,
    key: Term,
    value: Term,
    bias: Term | None = None,
    padding: Term | None = None,
    score_bias: Term | None = None,
    past_key: Term | None = None,
    past_value: Term | None = None,
) -> list[Term]:
    inputs = [query, key, value]
    if bias is not None:
        biases = _parts(tracer, bias, *(each.shape[2] for each in inputs))
        inputs = [add(tracer, *each) for each in zip(inputs, biases, strict=True)]
    queries, keys, values = (split_heads(tracer, x, node.attributes["num_heads"]) for x in inputs)
    cache = [with_past(tracer, past_key, keys), with_past(tracer, past_value, values)]
    return [_attend_with_padding(tracer, node, [queries, *cache], padding, score_bias), *cache]


def _unusual_grouping(node: Node) -> str | None:
    if not node.attributes["kv_num_heads"]:
        return "kv_num_heads is 0"
    if node.attributes.get("smooth_softmax", 0) > 0:
        return "no kernel for a smoothed softmax"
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

    # A prompt starts at 0 and may end in padding. Later tokens end at their batch's last key.
    is_prompt = total.item() == tokens
    last_keys = tracer.reshape(last_keys, (batch, 1))
    lengths = tracer.realize(tracer.apply("{0} + 1", last_keys, dtype=DataType.INT64))
    formula = "{2}" if is_prompt else "{0} < {1} ? {3} : {0} - {1} + {2}"
    places = tracer.realize(
        tracer.apply(formula, lengths, tokens, Coordinate((tokens,)), MAX_ELEMENTS)
    )
    if attributes.get("do_rotary"):
        if cosines is None or sines is None or not 2 == len(cosines.shape) == len(sines.shape):
            raise InvalidInput("do_rotary needs tables of cosines and sines")
        angles = [tracer.realize(take(tracer, each, places, 0)) for each in (cosines, sines)]
        interleaved = bool(attributes.get("rotary_interleaved"))
        queries, keys = (
            rotate(tracer, x, angles[0], angles[1], interleaved) for x in (queries, keys)
        )

    keys, values = (
        _written(tracer, past, new, places, total.item())
        for past, new in ((past_key, keys), (past_value, values))
    )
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


def _written(tracer: Tracer, past: Term | None, new: Tensor, places: Tensor, total: int) -> Tensor:
    """The cache, at least `total` long, with the new tokens in their places."""
    batch, heads, tokens, depth = new.shape
    past = past or tracer.full(0, new.dtype, (batch, heads, 0, depth))
    fits = len(past.shape) == 4 and (*past.shape[:2], past.shape[3]) == (batch, heads, depth)
    expect(fits and past.dtype is new.dtype, f"a cache of {past.shape} does not fit {new.shape}")
    cached = past.shape[2]
    if total <= cached:
        cache = tracer.writable(past)
    else:
        cache = Tensor.new(new.dtype, (batch, heads, total, depth))
        tracer.assign(cache.between(2, 0, cached), past)
        tracer.assign(cache.between(2, cached, total), Tensor.of(0, new.dtype))
    offsets = tracer.checked_offset(tracer.reshape(places, (batch, 1, tokens, 1)), cache, 2)
    starts = cache.view(new.shape, (*cache.strides[:2], 0, 1))
    tracer.assign(starts, new, Scatter(offsets, None))
    return cache
