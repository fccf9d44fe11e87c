"""Gathering by indices, as one Gather from flattened axes."""

from __future__ import annotations

from collections.abc import Sequence

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, product, require
from epkit_toolkit._decompositions.rules import rewrites


def gather_at(x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """`x[*coordinates]`, which must be in range and not negative. They broadcast together."""
    sizes, count = x.sizes, len(coordinates)
    flat = coordinates[0]
    for size, coordinate in zip(sizes[1:], coordinates[1:], strict=False):
        flat = flat * size + coordinate
    return x.reshape(product(sizes[:count]), *sizes[count:]).take(flat)


def _from_the_front(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """An index that is out of range fails here, before flattening hides it."""
    return x.builder.positions(x.size(axis)).take(indices)


@rewrites("GatherElements", widens=False)
def _gather_elements(g: Builder, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    require(indices.rank == x.rank)
    places = [indices if at == x.axis(axis) else indices.positions(at) for at in range(x.rank)]
    return gather_at(x, [_from_the_front(each, x, at) for at, each in enumerate(places)])


@rewrites("GatherND", widens=False)
def _gather_nd(g: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = indices.fixed_size(-1)
    require(0 <= batch_dims < indices.rank and 0 < depth <= x.rank - batch_dims)
    given = [indices.take(index, -1) for index in range(depth)]
    places = [*(given[0].positions(axis) for axis in range(batch_dims)), *given]
    return gather_at(x, [_from_the_front(each, x, axis) for axis, each in enumerate(places)])


@rewrites("ReverseSequence", widens=False)
def _reverse_sequence(
    g: Builder, x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int
) -> Tensor:
    require({batch_axis, time_axis} == {0, 1})
    batch, time = (g.positions(x.size(axis)).along(axis, 2) for axis in (batch_axis, time_axis))
    ends = lengths.checked(x.size(time_axis)).along(batch_axis, 2)
    source = (time < ends).where(ends - 1 - time, time)
    return gather_at(x, [source, batch] if batch_axis else [batch, source])


@rewrites("TensorScatter", widens=False)
def _tensor_scatter(
    g: Builder, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = cache.axis(axis)
    require(axis > 0 and mode in ("linear", "circular"))
    capacity, count = cache.size(axis), update.size(axis)
    rows = g.positions(capacity)
    if starts and mode == "linear":
        starts = starts.checked(capacity - count)
    offsets = rows - starts.along(0, axis + 1) if starts else rows
    offsets = offsets.op("Mod", g.max(capacity, 1)) if mode == "circular" else offsets
    sources = ((offsets > -1) & (offsets < count)).where(offsets + capacity, rows)
    leading = [g.positions(cache.size(at)).along(at, axis + 1) for at in range(axis)]
    return gather_at(g.concat([cache, update], axis), [*leading, sources])


@rewrites("OneHot", widens=False)
def _one_hot(g: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    count, indices = (
        depth.cast(DataType.INT64).reshape(1),
        indices.cast(DataType.INT64).unsqueeze(axis),
    )
    if g.node.version >= 11:
        indices = (indices < 0).where(indices + count, indices)
    is_hot = indices.equals(g.positions(count).along(axis, indices.rank))
    return is_hot.where(values.take(1), values.take(0))
