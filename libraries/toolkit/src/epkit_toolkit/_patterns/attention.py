"""Scaled dot-product attention, spelt out in elementary operators."""

from __future__ import annotations

import math

from epkit.sdk import Graph, Node, Value
from epkit_graph.support.frozen import frozen
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import Match, Matcher, expect, number, present, scaling

ANCHORS = ("Softmax",)


@frozen(kw_only=True)
class AttentionMatch(Match):
    """`softmax(scale * query @ transposed_key + mask) @ value`, over the last axis.

    The three operands have rank 4 and the mask at most that. They broadcast as in MatMul and Add.
    With `zero_nans`, weights that the softmax left NaN become zero.
    """

    query: Value
    transposed_key: Value
    value: Value
    mask: Value | None
    scale: float
    zero_nans: bool


def fuse(graph: Graph, softmax: Node) -> Fusion:
    """ONNX's Attention would give other results, so the replacement is an operator of our own.

    ONNX's does not broadcast its operands, pads a short mask where Add broadcasts it, and gives
    zeros for a fully masked row where Softmax gives NaN.
    """
    match = match_attention(graph, softmax)
    inputs = (match.query, match.transposed_key, match.value, match.mask)
    attributes = {"scale": match.scale, "zero_nans": int(match.zero_nans)}
    return replace_by(match, "epkit.fused.Attention", 1, *inputs, **attributes)


def match_attention(graph: Graph, softmax: Node) -> AttentionMatch:
    matcher = Matcher(graph, softmax)
    scores = present(softmax.input(0))
    expect(scores.rank == 4 and softmax.attributes.get("axis") in (-1, 3))

    mask = None
    if masking := matcher.producer(scores, "Add"):
        scores, mask = present(masking.input(0)), present(masking.input(1))
        if not _is_product(graph, scores):
            scores, mask = mask, scores
        expect(mask.rank is not None)
    scores, scale = _unscaled(matcher, scores)
    product = matcher.back(scores, "MatMul")
    query, query_scale = _unscaled(matcher, present(product.input(0)))
    key, key_scale = _unscaled(matcher, present(product.input(1)))
    scale *= query_scale * key_scale
    expect(math.isfinite(scale))

    weights = matcher.skip_copies(present(softmax.output()))
    guarded = _without_nans(matcher, weights)
    weights = matcher.skip_copies(guarded or weights)
    mixing = matcher.forward(weights, "MatMul")
    value = present(mixing.input(1))
    expect(mixing.input(0) is weights and value is not weights)
    expect(query.rank == key.rank == value.rank == 4)
    output = present(mixing.output())
    return AttentionMatch(
        nodes=matcher.finish(output, query, key, value, mask),
        output=output,
        query=query,
        transposed_key=key,
        value=value,
        mask=mask,
        scale=scale,
        zero_nans=guarded is not None,
    )


def _is_product(graph: Graph, value: Value) -> bool:
    node = graph.producer(value)
    if node is not None and (scaled := scaling(node)):
        node = graph.producer(scaled[0])
    return node is not None and node.op == "MatMul"


def _unscaled(matcher: Matcher, value: Value) -> tuple[Value, float]:
    """Take a multiplication by a number that only the pattern needs, if there is one."""
    node = matcher.graph.producer(value)
    scaled = scaling(node) if node and matcher.graph.sole_consumer(value) else None
    if node is None or scaled is None:
        return value, 1.0
    matcher.take(node)
    return scaled


def _without_nans(matcher: Matcher, weights: Value) -> Value | None:
    """Take `Where(IsNaN(weights), 0, weights)`, which guards against rows that are all masked."""
    readers = {node.op: node for node in matcher.graph.consumers(weights)}
    if readers.keys() != {"IsNaN", "Where"}:
        return None
    test, choice = matcher.take(readers["IsNaN"]), matcher.take(readers["Where"])
    expect(choice.input(0) is test.output() and choice.input(2) is weights)
    expect(number(choice.input(1), weights) == 0)
    return choice.output()
