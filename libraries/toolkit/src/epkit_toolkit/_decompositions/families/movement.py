"""Operators that move elements without looking at them."""

from __future__ import annotations

import itertools

from epkit.sdk import DataType
from epkit_graph.ops.dims import normalized_axes
from epkit_toolkit._decompositions.builder import Builder, Size, Tensor, product, require
from epkit_toolkit._decompositions.rules import Results, rewrites


def _entries(vector: Tensor, count: int) -> list[Size]:
    """Of a vector that must have that many."""
    require(vector.rank == 1 and vector.known_size(0) in (count, None))
    if vector.value.is_constant:
        return list(vector.contents.tolist())
    vector = vector.cast(DataType.INT64).reshape(count)
    return [vector.slice(0, index, index + 1) for index in range(count)]


@rewrites("Reshape", widens=False)
def _reshape(g: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    """A size of 0 copies the input's."""
    require(shape.rank == 1 and not allowzero)
    if shape.value.is_constant and shape.size(0) and x.value.rank is not None:
        sizes = enumerate(shape.contents.tolist())
        return x.reshape(*(size or (x.size(axis) if axis < x.rank else 0) for axis, size in sizes))
    own = g.concat([x.op("Shape"), shape * 0], 0).slice(0, 0, shape.size(0))
    return x.op("Reshape", shape.equals(0).where(own, shape), allowzero=1)


@rewrites("Flatten", widens=False)
def _flatten(g: Builder, x: Tensor, *, axis: int) -> Tensor:
    require(abs(axis) <= x.rank)
    return x.reshape(product(x.sizes[:axis]), product(x.sizes[axis:]))


@rewrites("Unsqueeze", widens=False)
def _unsqueeze(g: Builder, x: Tensor, axes: Tensor) -> Tensor:
    if axes.value.is_constant:
        rank, sizes = x.rank + axes.contents.size, iter(x.sizes)
        added = normalized_axes(axes.contents.ravel(), rank)
        return x.reshape(*(1 if axis in added else next(sizes) for axis in range(rank)))
    axes = axes.reshape(-1, 1)
    places = g.positions(x.rank + axes.fixed_size(0))
    chosen = places.take(axes)
    sources = places - (chosen < places).cast(DataType.INT64).reduce("Sum", 0, keep=False)
    is_added = chosen.equals(places).reduce("Max", 0, keep=False)
    shape = g.tensor([*x.sizes, 1]).take(is_added.where(-1, sources))
    return x.op("Reshape", shape, allowzero=1)


@rewrites("Squeeze", widens=False)
def _squeeze(g: Builder, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if not axes or axes.value.shape == (0,):
        return x.reshape(*(size for size in map(x.fixed_size, range(x.rank)) if size != 1))
    if axes.value.is_constant:
        dropped = set(map(x.axis, axes.contents.ravel().tolist()))
        return x.reshape(*(size for axis, size in enumerate(x.sizes) if axis not in dropped))
    require(axes.value.shape == (1,) and x.rank)  # More might repeat, which changes the rank.
    kept, place = g.positions(x.rank - 1), g.positions(x.rank).take(axes)
    return x.op("Reshape", x.op("Shape").take((kept < place).where(kept, kept + 1)), allowzero=1)


@rewrites("Transpose", widens=False)
def _transpose(g: Builder, x: Tensor) -> Tensor:
    return x.transpose(*reversed(range(x.rank)))


@rewrites("Slice", widens=False)
def _slice(
    g: Builder,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    require(not axes or not steps)
    count = starts.fixed_size(0)
    axes = axes or g.constant(range(count), starts.dtype)
    return x.op("Slice", starts, ends, axes, steps or g.constant([1] * count, starts.dtype))


@rewrites("Split", since=2, widens=False)
def _split(
    g: Builder, x: Tensor, lengths: Tensor | None = None, *, axis: int, num_outputs: int = 0
) -> Results:
    count, size = len(g.node.outputs), x.size(axis)
    require(num_outputs in (0, count))
    first: Size = 0
    if lengths and lengths.value.shape != (0,):
        parts = _entries(lengths, count)
        rest = size - sum(parts)
        require(isinstance(rest, Tensor) or rest == 0)
        first = rest.checked(0) if isinstance(rest, Tensor) else 0
    else:
        parts = [(size + (count - 1)) // count] * count
    bounds = itertools.pairwise(itertools.accumulate(parts, initial=first))
    return [x.op("Slice", [start], [end], [axis], [1]) for start, end in bounds]


@rewrites("Tile", since=6, widens=False)
def _tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    for axis, count in enumerate(_entries(repeats, x.rank)):
        if count != 1:
            sizes = x.sizes
            copies = x.unsqueeze(axis).op("Expand", [count, *[1] * (len(sizes) - axis)])
            x = copies.reshape(*sizes[:axis], count * sizes[axis], *sizes[axis + 1 :])
    return x


@rewrites("Pad", since=2, widens=False)
def _pad(
    g: Builder,
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str,
) -> Tensor:
    require(mode in ("constant", "edge", "reflect", "wrap"))
    for axis, (before, after) in enumerate(_margins(x, pads, axes)):
        if (before, after) == (0, 0):
            continue
        if mode == "constant":  # Cropping last lets a margin take away more than the input has.
            end = x.size(axis) + g.max(before, 0) + after
            x = x.pad(axis, g.max(before, 0), g.max(after, 0), fill.reshape() if fill else 0)
            x = x.slice(axis, g.max(0 - before, 0), end)
        else:
            x = x.slice(axis, g.max(0 - before, 0), x.size(axis) + g.min(after, 0))
            before, size = g.max(before, 0), x.size(axis)
            places = g.positions(before + size + g.max(after, 0)) - before
            x = x.take(_folded_back(places, size, mode), axis)
    return x


def _margins(x: Tensor, pads: Tensor, axes: Tensor | None) -> list[tuple[Size, Size]]:
    """For each axis of `x`."""
    if axes and not axes.value.is_constant:
        every = x.builder.positions(x.rank)
        is_padded = every.take(axes).equals(every.along(0, 2))
        spread = is_padded.where(pads.reshape(2, 1, axes.size(0)), 0).reduce("Sum", 2)
        pads, axes = spread.reshape(2 * x.rank), None
    chosen = normalized_axes(axes.contents.ravel(), x.rank) if axes else range(x.rank)
    amounts = _entries(pads, 2 * len(chosen))
    pairs = {axis: (amounts[i], amounts[i + len(chosen)]) for i, axis in enumerate(chosen)}
    return [pairs.get(axis, (0, 0)) for axis in range(x.rank)]


def _folded_back(places: Tensor, size: Size, mode: str) -> Tensor:
    g = places.builder
    if mode == "edge":
        return places.op("Max", 0).op("Min", size - 1)
    if mode == "wrap":
        return places.op("Mod", g.max(size, 1))
    period = g.max(2 * size - 2, 1)
    phase = places.op("Mod", period)
    return phase.op("Min", period - phase)


@rewrites("DepthToSpace", widens=False)
def _depth_to_space(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.rank == 4 and blocksize > 0 and mode in ("DCR", "CRD"))
    batch, channels, height, width = x.sizes
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        y = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, depth, height * blocksize, width * blocksize)


@rewrites("SpaceToDepth", widens=False)
def _space_to_depth(g: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    require(x.rank == 4 and blocksize > 0 and mode in ("DCR", "CRD"))
    batch, channels, height, width = x.sizes
    height, width = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    y = blocks.transpose(*((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)))
    return y.reshape(batch, channels * blocksize**2, height, width)


@rewrites("Trilu", widens=False)
def _triangle(g: Builder, x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonals, limit = x.positions(-1) - x.positions(-2), k.reshape() if k else 0
    return (diagonals < limit if upper else diagonals > limit).where(0, x)
