"""Operators that only move elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from epkit_qnn._axes import MAX_RANK, around, merge, runs_of, with_size
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._program import BOOL, FLOAT, INT, Sizes, Tensor, require
from epkit_qnn._registry import lowers
from epkit_qnn._values import fixed_shape
from epkit_toolkit import inverse_order, pad_margins, reshaped, sliced


def take(b: Builder, x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """The elements at constant indices along an axis."""
    if x.contents is not None and not x.quantization:
        return b.constant(np.take(x.contents, np.array(indices, np.intp), axis))
    if not indices and not x.quantization:
        return b.constant(np.empty(with_size(x.shape, axis, 0), x.dtype))
    if x.dtype == BOOL:
        return b.cast(take(b, b.cast(x, INT), axis, indices), BOOL)
    if list(indices) == list(range(x.shape[axis])):
        return x
    order = b.layout(x)
    x, axis = b.transpose(x, order), order.index(axis)
    shape = with_size(x.shape, axis, len(indices))
    if x.rank > MAX_RANK:
        x, axis = b.reshape(x, around(x.shape, axis)), 1
    taken = with_size(x.shape, axis, len(indices))
    if isinstance(indices, range) and indices.step > 0:
        ranges = np.array([(0, size, 1) for size in x.shape], INT)
        size = x.shape[axis]
        ranges[axis] = indices.start, min(indices.stop, size), min(indices.step, size)
        result = b.op("StridedSlice", [x], taken, ranges=ranges)
    else:
        result = gather(b, x, b.constant(np.array(indices, INT)), axis)
    return b.transpose(b.reshape(result, shape), inverse_order(order))


def gather(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """QNN's own Gather, with a vector of indices."""
    if b.on_htp and x.dtype == INT and not x.quantization:
        # HTP misreads the last row of a narrow table of integers, so that must be a spare one.
        x = concat(b, [x, b.constant(np.zeros(with_size(x.shape, axis, 1), INT))], axis)
    return b.op("Gather", [x, indices], with_size(x.shape, axis, indices.size), axis=np.int32(axis))


def concat(b: Builder, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in tensors if part.shape[axis]] or [tensors[0]]
    if len(parts) == 1:
        return parts[0]
    arrays = [x.contents for x in parts if x.contents is not None and not x.quantization]
    if len(arrays) == len(parts):
        return b.constant(np.concatenate(arrays, axis))
    order = b.layout(*parts)
    parts, axis = [b.transpose(part, order) for part in parts], order.index(axis)
    length = sum(part.shape[axis] for part in parts)
    shape = with_size(parts[0].shape, axis, length)
    if len(shape) > MAX_RANK:
        parts, axis = [b.reshape(part, around(part.shape, axis)) for part in parts], 1
    result = b.op("Concat", parts, with_size(parts[0].shape, axis, length), axis=axis)
    return b.transpose(b.reshape(result, shape), inverse_order(order))


def expand(b: Builder, x: Tensor, shape: Sizes) -> Tensor:
    if x.contents is not None and not x.quantization:
        return b.constant(np.broadcast_to(x.contents, shape))
    x = b.with_rank(x, len(shape))
    if x.shape == shape:
        return x
    wide = [axis for axis, size in enumerate(shape) if size != 1]
    runs = runs_of(wide, lambda axis: x.shape[axis] == 1)
    source, target = merge(x.shape, runs), merge(shape, runs)
    require(all(target), "QNN cannot handle a tensor with no elements")
    multiples = [after // before for before, after in zip(source, target, strict=True)]
    return b.reshape(b.op("Tile", [b.reshape(x, source)], target, multiples=multiples), shape)


def pad(b: Builder, x: Tensor, amounts: Sequence[tuple[int, int]], value: float) -> Tensor:
    """Pad with a constant. The amounts must not be negative."""
    if not any(itertools.chain(*amounts)):
        return x
    order = b.layout(x)
    # The CPU backend validates its Pad, and then fails to compile it. Before a product, HTP
    # leaves what was in memory at the end of the last axis.
    is_safe = b.on_htp and not amounts[order[-1]][1]
    if is_safe and x.dtype == FLOAT and x.rank <= MAX_RANK and abs(value) <= b.largest:
        x, amounts = b.transpose(x, order), [amounts[axis] for axis in order]
        shape = [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)]
        padded = b.op(
            "Pad", [x], shape, scheme=0, pad_amount=amounts, pad_constant_value=float(value)
        )
        return b.transpose(padded, inverse_order(order))
    return _extend(b, x, amounts, b.constant(value, x.dtype))


def _extend(b: Builder, x: Tensor, amounts: Sequence[tuple[int, int]], value: Tensor) -> Tensor:
    for axis, pair in enumerate(amounts):
        shapes = (with_size(x.shape, axis, amount) for amount in pair)
        before, after = ([expand(b, value, shape)] if shape[axis] else [] for shape in shapes)
        x = concat(b, [*before, x, *after], axis)
    return x


@lowers("Identity", on_codes=True)
def _identity(b: Builder, call: Call) -> Tensor:
    return call[0]


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze", constants=(1,), on_codes=True)
def _reshape(b: Builder, call: Call) -> Tensor:
    return b.reshape(call[0], reshaped(call.node, call[0].shape, call.array(1)))


@lowers("Transpose", on_codes=True)
def _transpose(b: Builder, call: Call) -> Tensor:
    x = call[0]
    order = call.attribute("perm") or tuple(reversed(range(x.rank)))
    require(sorted(order) == list(range(x.rank)), "its `perm` is no permutation of the axes")
    return b.transpose(x, order)


@lowers("Concat", on_codes=True)
def _concat(b: Builder, call: Call) -> Tensor:
    return concat(b, call.all(), call.axis(call[0].rank, 1))


@lowers("Split", constants=(1,))
def _split(b: Builder, call: Call) -> Sequence[Tensor]:
    x, axis = call[0], call.axis(call[0].rank)
    require(all(call.node.outputs), "one of its outputs is left out")
    sizes = [fixed_shape(output)[axis] for output in call.node.writes()]
    require(sum(sizes) == x.shape[axis], "its parts do not add up to the whole")
    edges = itertools.accumulate(sizes, initial=0)
    return [take(b, x, axis, range(*pair)) for pair in itertools.pairwise(edges)]


@lowers("Slice", constants=(1, 2, 3, 4), on_codes=True)
def _slice(b: Builder, call: Call) -> Tensor:
    x = call[0]
    starts, ends = np.array(call.numbers(1)), np.array(call.numbers(2))
    for axis, indices in enumerate(sliced(x.shape, starts, ends, call.array(3), call.array(4))):
        x = take(b, x, axis, indices)
    return x


@lowers("Expand", constants=(1,))
def _expand(b: Builder, call: Call) -> Tensor:
    return expand(b, call[0], call.shape)


@lowers("Tile", constants=(1,), since=6)
def _tile(b: Builder, call: Call) -> Tensor:
    return b.op("Tile", [call[0]], call.shape, multiples=call.numbers(1) or [1])


@lowers("Pad", constants=(1, 3), since=2)
def _pad(b: Builder, call: Call) -> Tensor:
    x, pads, mode = call[0], call.numbers(1), call.attribute("mode")
    require(mode in ("constant", "edge", "reflect", "wrap", "symmetric"), f"unknown mode {mode!r}")
    require(mode == "constant" or min(pads, default=0) >= 0, "only constant padding may crop")
    amounts = [(0, 0)] * x.rank
    for axis, (before, after) in enumerate(pad_margins(x.rank, np.array(pads), call.array(3))):
        size = x.shape[axis]
        if mode == "constant":
            x = take(b, x, axis, range(max(-before, 0), size - max(-after, 0)))
            amounts[axis] = max(before, 0), max(after, 0)
        else:
            require(size, "QNN cannot handle a tensor with no elements")
            x = take(b, x, axis, np.pad(np.arange(size), (before, after), mode).tolist())
    value = call.get(2)
    if value is None or not value.size:
        return pad(b, x, amounts, 0)
    require(value.size == 1, "it pads with several values")
    if value.contents is None:
        return _extend(b, x, amounts, b.reshape(value, ()))
    return pad(b, x, amounts, value.contents.item())


@lowers("DepthToSpace", floats_only=True)
def _depth_to_space(b: Builder, call: Call) -> Tensor:
    batch, channels, height, width = call.shape
    block, mode = call.attribute("blocksize"), int(call.attribute("mode") == "CRD")
    shape = batch, height, width, channels
    return b.first(
        b.op("DepthToSpace", [b.last(call[0])], shape, block_size=[block] * 2, mode=mode)
    )


@lowers("SpaceToDepth", floats_only=True)
def _space_to_depth(b: Builder, call: Call) -> Tensor:
    batch, channels, height, width = call.shape
    block, mode = call.attribute("blocksize"), int(call.attribute("mode") == "CRD")
    shape = batch, height, width, channels
    return b.first(
        b.op("SpaceToDepth", [b.last(call[0])], shape, block_size=[block] * 2, mode=mode)
    )


@lowers("Trilu", constants=(1,))
def _trilu(b: Builder, call: Call) -> Tensor:
    x, (offset,) = call[0], call.numbers(1) or [0]
    require(x.rank >= 2 and x.dtype != BOOL, "it takes matrices of numbers")
    rows, columns = np.ogrid[: x.shape[-2], : x.shape[-1]]
    kept = columns - rows >= offset if call.attribute("upper") else columns - rows <= offset
    return b.select(b.constant(kept), x, 0)


def as_matrix(b: Builder, x: Tensor, axis: int) -> Tensor:
    """With the axes before `axis` as rows, and the rest as columns."""
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Shape")
def _shape(b: Builder, call: Call) -> Tensor:
    sizes = fixed_shape(call.value(0))[call.attribute("start") : call.attribute("end")]
    return call.constant_result(np.array(sizes))


@lowers("Size")
def _size(b: Builder, call: Call) -> Tensor:
    return call.constant_result(np.array(math.prod(fixed_shape(call.value(0)))))
