"""Scaled dot-product attention. The tensors are laid out as batch, head, position, depth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._fusions.recipes import (
    SIDE,
    Recipe,
    Sketch,
    Step,
    observed,
    recipe,
    step,
)
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, Shape, Tensor

_SHAPE = (2, 2, SIDE, SIDE)
_SCALE = 1 / math.sqrt(SIDE)
_HIDDEN = -10_000
_LOWEST = float(np.finfo(np.float32).min)
_OF_PADDING = (2, 1, 1, SIDE)
_SWAP_LAST = [0, 1, 3, 2]
_HEADS_FIRST = [0, 2, 1, 3]


def _times(b: Sketch, x: Tensor, factor: float = _SCALE) -> Tensor:
    return b.inner("scaled", b.by_number("Mul", x, factor))


def _over_root(b: Sketch, x: Tensor, depth: int = SIDE) -> Tensor:
    return b.inner("scaled", b.by_number("Div", x, math.sqrt(depth)))


def _times_tensor(b: Sketch, x: Tensor, shape: Shape, fed: bool = False) -> Tensor:
    return b.op("Mul", x, b.weights(shape, spread=0.5, mean=0.3, fed=fed))


def _root_over(b: Sketch, x: Tensor) -> Tensor:
    return b.op("Div", b.number(8 * SIDE, x), x)


def _soft_cap(b: Sketch, x: Tensor) -> Tensor:
    return b.by_number("Mul", b.op("Tanh", b.by_number("Div", x, 0.5)), 0.5)


def _transposed(b: Sketch, x: Tensor, order: Sequence[int] = _SWAP_LAST) -> Tensor:
    return b.inner("transposed", b.op("Transpose", x, perm=list(order)))


def _visible(b: Sketch, sizes: Sequence[int], hides_a_row: bool = False) -> Array:
    """Half of the keys, and others in each row."""
    visible = b.values.permuted(np.broadcast_to(np.arange(sizes[-1]) % 2 == 0, sizes), axis=-1)
    if hides_a_row:
        visible[..., -1, :] = False
    return visible


def _mask(
    b: Sketch,
    x: Tensor,
    shape: Shape = _OF_PADDING,
    hidden: float = _HIDDEN,
    op: str = "Add",
    hides_a_row: bool = False,
) -> Tensor:
    mask = b.feed(shape, lambda sizes: np.where(_visible(b, sizes, hides_a_row), 0, hidden))
    return b.inner("masked", b.op(op, x, mask))


def _triangle(b: Sketch, x: Tensor, diagonal: int = 0, width: int = SIDE) -> Tensor:
    """A constant mask: causal, or one that looks much like it."""
    visible = np.tri(SIDE, k=diagonal, dtype=bool) & ~np.tri(SIDE, k=diagonal - width, dtype=bool)
    return b.op("Add", x, b.constant(np.where(visible, 0, _HIDDEN), x.dtype))


def _mask_from_ones(b: Sketch, x: Tensor) -> Tensor:
    ones = b.cast(b.feed(_OF_PADDING, lambda sizes: _visible(b, sizes), np.int64), x.dtype)
    return b.op("Add", x, b.by_number("Mul", b.op("Sub", b.number(1, x), ones), _HIDDEN))


def _where(b: Sketch, x: Tensor, hidden: float = _HIDDEN, true_hides: bool = False) -> Tensor:
    condition = b.feed((2, 1, SIDE, SIDE), lambda sizes: _visible(b, sizes), bool)
    choices = (x, b.number(hidden, x))
    return b.op("Where", condition, *(choices[::-1] if true_hides else choices), dtype=x.dtype)


def _bias(b: Sketch, x: Tensor, shape: Shape, fed: bool = False) -> Tensor:
    return b.op("Add", x, b.weights(shape, spread=2, fed=fed))


def _taken_from_bias(b: Sketch, x: Tensor) -> Tensor:
    return b.op("Sub", b.weights(_OF_PADDING, fed=True), x)


def _nan_guard(b: Sketch, x: Tensor, instead: float = 0) -> Tensor:
    return b.op("Where", b.op("IsNaN", x, dtype=bool), b.number(instead, x), x, dtype=x.dtype)


def _cast(b: Sketch, x: Tensor, to: Any) -> Tensor:
    return b.cast(x, to)


def _split_into_heads(b: Sketch, x: Tensor, order: Sequence[int] = _HEADS_FIRST) -> Tensor:
    return _transposed(b, b.op("Reshape", x, b.constant([0, 0, -1, SIDE])), order)


def _join_heads(b: Sketch, x: Tensor, order: Sequence[int] = _HEADS_FIRST) -> Tensor:
    return b.op("Reshape", _transposed(b, x, order), b.constant([0, 0, -1]))


def _after_past(b: Sketch, x: Tensor) -> Tensor:
    present = b.op("Concat", b.data((2, 2, 3, SIDE)), x, axis=2)
    b.output(present)
    return present


def _attention(
    b: Sketch,
    *,
    shapes: tuple[Shape, Shape, Shape] = (_SHAPE, _SHAPE, _SHAPE),
    mean: float = 0,
    query: Sequence[Step] = (),
    key: Sequence[Step] = (_transposed,),
    value: Sequence[Step] = (),
    scores: Sequence[Step] = (_over_root,),
    axis: int | None = -1,
    weights: Sequence[Step] = (),
    value_first: bool = False,
    result: Sequence[Step] = (),
) -> Tensor:
    """Each sequence of steps is applied to the value of that name."""
    queries, keys, values = (
        b.then(b.data(shape, spread=1 / (1 + mean), mean=mean), *steps)
        for shape, steps in zip(shapes, (query, key, value), strict=True)
    )
    logits = b.then(b.inner("scores", b.op("MatMul", queries, keys)), *scores)
    shares = b.then(b.inner("weights", b.op("Softmax", logits, axis=axis)), *weights)
    operands = (values, shares) if value_first else (shares, values)
    return b.then(b.op("MatMul", *operands), *result)


def _scored(*steps: Step, **fields: Any) -> Recipe:
    """With the usual scale, and then `steps`."""
    return recipe(_attention, scores=(_over_root, *steps), **fields)


def _through_heads(join: Sequence[int]) -> Recipe:
    return _scored(
        _mask,
        shapes=((2, SIDE, 2 * SIDE),) * 3,
        query=[_split_into_heads],
        key=[step(_split_into_heads, order=[0, 2, 3, 1])],
        value=[_split_into_heads],
        result=[step(_join_heads, order=join)],
    )


_MASKED = _scored(_mask)
_ROOT = step(_times, factor=math.sqrt(_SCALE))
_ROW_OF_NANS = step(_mask, shape=(2, 1, SIDE, SIDE), hidden=-math.inf, hides_a_row=True)
_LENGTH = (SIDE, 5)

RECIPES = {
    "plain": _scored(),
    # Masks.
    "mask": _MASKED,
    "mask_commuted": _MASKED.using(commuted=True),
    "mask_for_each_query": _scored(step(_mask, shape=(2, 1, SIDE, SIDE))),
    "mask_for_each_head": _scored(step(_mask, shape=(2, SIDE, SIDE))),
    "mask_of_full_shape": _scored(step(_mask, shape=_SHAPE)),
    "mask_of_rank_2": _scored(step(_mask, shape=(SIDE, SIDE))),
    "mask_of_rank_1": _scored(step(_mask, shape=(SIDE,))),
    "mask_of_minus_infinity": _scored(step(_mask, hidden=-math.inf)),
    "mask_of_lowest": _scored(step(_mask, hidden=_LOWEST)),
    "mask_of_minus_two": _scored(step(_mask, hidden=-2)),
    "mask_subtracted": _scored(step(_mask, hidden=-_HIDDEN, op="Sub")),
    "mask_multiplied": _scored(step(_mask, hidden=1, op="Mul")),
    "mask_from_ones": _scored(_mask_from_ones),
    "mask_by_where": _scored(_where),
    "mask_by_where_inverted": _scored(step(_where, true_hides=True)),
    "mask_by_where_with_zero": _scored(step(_where, hidden=0)),
    "mask_causal": _scored(_triangle),
    "mask_causal_shifted": _scored(step(_triangle, diagonal=2)),
    "mask_sliding_window": _scored(step(_triangle, width=2)),
    "mask_causal_and_padding": _scored(_triangle, step(_mask, hidden=-4)),
    "mask_before_scale": recipe(_attention, scores=[step(_mask, hidden=-4), _over_root]),
    "mask_after_softmax": _scored(weights=[step(_mask, hidden=1, op="Mul")]),
    "mask_stretches_batch": _scored(_mask, shapes=((1, *_SHAPE[1:]),) * 3),
    "mask_adds_axis": _scored(step(_mask, shape=(1, *_OF_PADDING))),
    "bias_constant": _scored(step(_bias, shape=(1, 2, SIDE, SIDE))),
    "bias_along_queries": _scored(step(_bias, shape=(SIDE, 1), fed=True)),
    "bias_minus_scores": _scored(_taken_from_bias),
    # A query that sees no key.
    "hidden_row_of_lowest": _scored(
        step(_mask, shape=(2, 1, SIDE, SIDE), hidden=_LOWEST, hides_a_row=True)
    ),
    "hidden_row_gives_nan": _scored(_ROW_OF_NANS),
    "hidden_row_guarded": _scored(_ROW_OF_NANS, weights=[_nan_guard]),
    "hidden_row_guarded_by_one": _scored(_ROW_OF_NANS, weights=[step(_nan_guard, instead=1)]),
    # Scales.
    "scale_none": recipe(_attention, scores=[]),
    "scale_by_mul": recipe(_attention, scores=[_times]),
    "scale_other_factor": recipe(_attention, scores=[step(_times, factor=0.05)]),
    "scale_other_divisor": recipe(_attention, scores=[step(_over_root, depth=400)]),
    "scale_negative": recipe(_attention, scores=[step(_times, factor=-_SCALE)]),
    "scale_on_query": recipe(_attention, query=[_times], scores=[]),
    "scale_on_key": recipe(_attention, key=[_times, _transposed], scores=[]),
    "scale_on_transposed_key": recipe(_attention, key=[_transposed, _times], scores=[]),
    "scale_on_both": recipe(_attention, query=[_ROOT], key=[_transposed, _ROOT], scores=[]),
    "scale_on_query_and_scores": _scored(query=[_times]),
    "scale_on_value": _scored(value=[_times]),
    "scale_on_weights": _scored(weights=[_times]),
    "scale_for_each_head": recipe(_attention, scores=[step(_times_tensor, shape=(2, 1, 1))]),
    "scale_fed": recipe(_attention, scores=[step(_times_tensor, shape=(), fed=True)]),
    "scale_div_swapped": recipe(_attention, mean=1.5, scores=[_root_over]),
    "soft_cap": _scored(_soft_cap),
    # The axis of Softmax. Before opset 13 it covers all the axes from that one on.
    "softmax_default_axis": _scored(axis=None),
    "softmax_axis_3": _scored(axis=3),
    "softmax_over_queries": _scored(axis=-2),
    "softmax_over_heads": _scored(axis=1),
    "softmax_opset_12": _scored(axis=3).using(opset=12),
    "softmax_opset_12_axis_2": _scored(axis=2).using(opset=12),
    "softmax_opset_12_default_axis": _scored(axis=None).using(opset=12),
    # Transposes and shapes.
    "key_not_transposed": _scored(key=[]),
    "key_transposed_otherwise": _scored(key=[step(_transposed, order=[1, 0, 3, 2])]),
    "query_transposed": _scored(query=[_transposed]),
    "value_transposed": _scored(value=[_transposed]),
    "weights_transposed": _scored(weights=[_transposed]),
    "value_times_weights": _scored(value_first=True),
    "heads_split_and_joined": _through_heads(_HEADS_FIRST),
    "heads_joined_otherwise": _through_heads([0, 2, 3, 1]),
    "shared_key_and_value_head": _scored(shapes=(_SHAPE, (2, 1, SIDE, SIDE), (2, 1, SIDE, SIDE))),
    "cross": _scored(_mask, shapes=((2, 3, 5, SIDE), (2, 3, SIDE, SIDE), (2, 3, SIDE, 4))),
    "one_query_with_past": _scored(
        shapes=((2, 2, 1, SIDE),) * 3, key=[_after_past, _transposed], value=[_after_past]
    ),
    "long": _scored(
        step(_mask, shape=(1, 1, 1, 131)), shapes=((1, 1, 35, SIDE), *[(1, 1, 131, SIDE)] * 2)
    ),
    "rank_3": _scored(shapes=(_SHAPE[1:],) * 3, key=[step(_transposed, order=[0, 2, 1])]),
    "two_lengths": _scored(step(_mask, shape=(2, 1, 1, _LENGTH)), shapes=((2, 2, _LENGTH, 8),) * 3),
    "float16": _MASKED.using(dtype=HALF),
    "float16_with_softmax_in_float32": _scored(
        _mask, step(_cast, to=FLOAT), weights=[step(_cast, to=HALF)]
    ).using(dtype=HALF),
    **observed("", _MASKED, "weights", "transposed", "scores", "scaled", "masked"),
}
