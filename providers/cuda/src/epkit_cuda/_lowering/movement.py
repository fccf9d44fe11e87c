"""Operators that rearrange elements. Most of them only make a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit_cuda._lowering.generate import rows_and_columns
from epkit_cuda._lowering.indexing import take_known
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.symbols import is_symbol, larger, varies
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer, check_size, natural_order
from epkit_toolkit import (
    broadcast_shape,
    normalized_axes,
    pad_margins,
    reshaped,
    sliced,
)


def concatenate(tracer: Tracer, pieces: Sequence[Term], axis: int) -> Term:
    """A piece that has no length along `axis` is skipped, whatever its other sizes are."""
    misfit = f"shapes {[piece.shape for piece in pieces]} cannot be joined along axis {axis}"
    expect(len({len(piece.shape) for piece in pieces}) == 1, misfit)
    filled = [piece for piece in pieces if piece.shape[axis]] or [pieces[0]]
    others = [(*piece.shape[:axis], *piece.shape[axis + 1 :]) for piece in filled]
    expect(all(each == others[0] for each in others), misfit)
    first = filled[0]
    if len(filled) == 1:
        return first
    shape = list(first.shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    check_size(shape)
    # The stride of an axis of size 1 means nothing, so take the layout of the largest input.
    largest = max(filled, key=lambda piece: piece.shape[axis])
    result = Tensor.new(
        first.dtype, shape, natural_order(largest) if largest.shape[axis] > 1 else None
    )
    start = 0
    for piece in filled:
        tracer.assign(result.between(axis, start, start + piece.shape[axis]), piece)
        start += piece.shape[axis]
    return result


def transpose(tracer: Tracer, x: Term, axes: Sequence[int]) -> Term:
    """No element moves, so a product can still take a bias, a residual and an activation."""
    if isinstance(x, Product) and x.result is None:
        shape = tuple(x.shape[axis] for axis in axes)
        return replace(x, shape=shape, order=tuple(map(axes.index, x.order)))
    return tracer.realize(x).transposed(*axes)


@lowers("Identity")
def _identity(tracer: Tracer, node: Node, x: Term) -> Term:
    return x


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze", on_host=(1,))
def _reshape(tracer: Tracer, node: Node, x: Term, operand: Array | None = None) -> Term:
    return tracer.reshape(x, reshaped(node, x.shape, operand))


@lowers("Transpose")
def _transpose(tracer: Tracer, node: Node, x: Term) -> Term:
    rank = len(x.shape)
    axes = normalized_axes(node.attributes.get("perm", reversed(range(rank))), rank)
    expect(len(axes) == rank, f"perm {axes} is not for rank {rank}")
    return transpose(tracer, x, axes)


@lowers("Expand", on_host=(1,))
def _expand(tracer: Tracer, node: Node, x: Term, wanted: Array) -> Term:
    shape = broadcast_shape(x.shape, wanted.ravel().tolist())
    check_size(shape)
    return x if shape == x.shape else tracer.realize(x).broadcast(shape)


@lowers("Slice", on_host=(1, 2, 3, 4))
def _slice(
    tracer: Tracer,
    node: Node,
    x: Term,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Term:
    part = tracer.realize(x)
    if not varies((*x.shape, *starts.flat, *ends.flat)):
        return part.within(sliced(x.shape, starts, ends, axes, steps))
    # Ranges would fix every size, so take one axis at a time.
    chosen = normalized_axes(range(starts.size) if axes is None else axes.flat, len(x.shape))
    steps = np.ones(starts.size, int) if steps is None else steps
    for axis, *bounds, step in zip(chosen, starts.flat, ends.flat, steps.flat, strict=True):
        size = x.shape[axis]
        if step == 1:
            part = part.between(axis, *(_position(bound, size) for bound in bounds))
        else:
            start, end, step = (np.array([each], int) for each in (*bounds, step))
            part = part.along(axis, *sliced([size], start, end, None, step))
    return part


def _position(bound: int, size: int) -> int:
    """Where a bound of a slice that goes forwards is, from 0 to `size`."""
    bound = bound if is_symbol(bound) else int(bound)
    return larger(bound + size, 0) if bound < 0 else min(bound, size)


@lowers("Split", on_host=(1,))
def _split(tracer: Tracer, node: Node, x: Term, split: Array | None = None) -> list[Term]:
    (axis,) = normalized_axes([node.attributes.get("axis", 0)], len(x.shape))
    size, count = x.shape[axis], len(node.outputs)
    if split is None:
        each = count_pieces(size, count)
        expect(node.version >= 18 or size % count == 0, f"{size} is not a multiple of {count}")
        lengths = [max(0, min(each, size - index * each)) for index in range(count)]
    else:
        lengths = split.ravel().tolist()
    fits = len(lengths) == count and sum(lengths) == size and min(lengths) >= 0
    expect(fits, f"an axis of {size} cannot be split into {count} parts of {lengths}")
    tensor = tracer.realize(x)
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [tensor.between(axis, *each) for each in bounds]


@lowers("Concat")
def _concat(tracer: Tracer, node: Node, *pieces: Term) -> Term:
    (axis,) = normalized_axes([node.attributes.get("axis", 1)], len(pieces[0].shape))
    return concatenate(tracer, pieces, axis)


@lowers("Tile", on_host=(1,))
def _tile(tracer: Tracer, node: Node, x: Term, repeats: Array) -> Term:
    counts = repeats.ravel().tolist()
    expect(len(counts) == len(x.shape), f"repeats {counts} are not for shape {x.shape}")
    pairs = list(zip(counts, x.shape, strict=True))
    repeated = tuple(itertools.chain(*pairs))
    check_size(repeated)
    spread = tracer.shaped(x, [each for size in x.shape for each in (1, size)])
    return tracer.reshape(spread.broadcast(repeated), list(map(math.prod, pairs)))


@lowers("DepthToSpace", "SpaceToDepth")
def _blocks(tracer: Tracer, node: Node, x: Term) -> Term:
    side = node.attributes["blocksize"]
    expect(len(x.shape) == 4 and side > 0, f"shape {x.shape} has no blocks of side {side}")
    batch, depth, height, width = x.shape
    channels_first = node.attributes.get("mode") == "CRD"
    if node.op == "SpaceToDepth":
        height, width = height // side, width // side
        split = tracer.shaped(x, (batch, depth, height, side, width, side))
        axes = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
        return tracer.reshape(split.transposed(*axes), (batch, depth * side**2, height, width))
    depth //= side**2
    inner = (depth, side, side) if channels_first else (side, side, depth)
    split = tracer.shaped(x, (batch, *inner, height, width))
    axes = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    return tracer.reshape(split.transposed(*axes), (batch, depth, height * side, width * side))


def _unknown_padding(node: Node) -> str | None:
    known = node.version > 1 and node.attributes["mode"] in ("constant", "edge", "reflect", "wrap")
    return None if known else "no kernel for this kind of padding"


@lowers("Pad", on_host=(1, 3), refuse=_unknown_padding)
def _pad(
    tracer: Tracer,
    node: Node,
    x: Term,
    pads: Array,
    filler: Term | None = None,
    axes: Array | None = None,
) -> Term:
    margins = pad_margins(len(x.shape), pads, axes)
    zero = Tensor.of(0, x.dtype)
    mode = node.attributes["mode"]
    if mode == "constant":
        is_given = filler is not None and 0 not in filler.shape
        return tracer.pad(x, margins, tracer.reshape(filler, ()) if filler and is_given else zero)

    x = tracer.pad(x, [(min(before, 0), min(after, 0)) for before, after in margins], zero)
    for axis, (before, after) in enumerate(margins):
        if before > 0 or after > 0:
            added = (max(before, 0), max(after, 0))
            expect(x.shape[axis] > 0, f"an empty axis cannot be padded in mode {mode!r}")
            check_size([x.shape[axis] + sum(added)])
            x = take_known(tracer, x, np.pad(np.arange(x.shape[axis]), added, mode), axis)
    return x


@lowers("Shape")
def _shape(tracer: Tracer, node: Node, x: Term) -> Term:
    sizes = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return Tensor.of(sizes, DataType.INT64)


@lowers("Size")
def _size(tracer: Tracer, node: Node, x: Term) -> Term:
    return Tensor.of(math.prod(x.shape), DataType.INT64)


@lowers("Trilu")
def _triangle(tracer: Tracer, node: Node, x: Term, diagonal: Term | None = None) -> Term:
    formula = f"{{2}} - {{1}} {'>=' if node.attributes['upper'] else '<='} {{3}} ? {{0}} : 0"
    offset = 0 if diagonal is None else tracer.reshape(diagonal, ())
    return tracer.apply(formula, x, *rows_and_columns(x), offset)
