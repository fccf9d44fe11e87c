"""Gathering and scattering. Both are elementwise work with an offset that is computed."""

from __future__ import annotations

import functools

from epkit.sdk import Array, DataType, Node
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.codegen import Scatter
from epkit_cuda._tracing.expressions import Coordinate, Expression
from epkit_cuda._tracing.tensors import Sizes, Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import normalized_axes

_COMBINERS = {
    "none": None,
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
}


def take(tracer: Tracer, data: Term, indices: Term, axis: int) -> Term:
    """What Gather computes."""
    table = tracer.realize(data)
    trailing = (1,) * (len(table.shape) - axis - 1)
    spread = tracer.reshape(indices, (*indices.shape, *trailing))
    starts = _starts(table, axis, axis + 1, indices.shape)
    return tracer.look_up(starts, tracer.checked_offset(spread, table, axis))


def take_known(tracer: Tracer, data: Term, indices: Array, axis: int) -> Tensor:
    """Gather with a vector of indices known to be valid. The result has the layout of the data."""
    table = tracer.realize(data)
    taken = looked_up(tracer, table, indices, axis)
    return tracer.assign(Tensor.new(taken.dtype, taken.shape, table.order), taken)


def looked_up(tracer: Tracer, table: Tensor, indices: Array, axis: int) -> Expression:
    offsets = (indices * table.strides[axis]).reshape(-1, *[1] * (len(table.shape) - axis - 1))
    starts = _starts(table, axis, axis + 1, (len(indices),))
    return tracer.look_up(starts, Tensor.of(offsets, DataType.INT32))


def _starts(table: Tensor, first: int, end: int, shape: Sizes) -> Tensor:
    """The table with its axes from `first` to `end` at index 0, and `shape` in their place."""
    return table.view(
        (*table.shape[:first], *shape, *table.shape[end:]),
        (*table.strides[:first], *[0] * len(shape), *table.strides[end:]),
    )


def _by_element(
    tracer: Tracer, node: Node, table: Tensor, indices: Term
) -> tuple[Tensor, Expression]:
    rank = len(table.shape)
    (axis,) = normalized_axes([node.attributes["axis"]], rank)
    fits = len(indices.shape) == rank and all(
        indices.shape[each] <= table.shape[each] for each in range(rank) if each != axis
    )
    expect(fits, f"indices of shape {indices.shape} do not fit data of shape {table.shape}")
    strides = [0 if each == axis else stride for each, stride in enumerate(table.strides)]
    return table.view(indices.shape, strides), tracer.checked_offset(indices, table, axis)


def _by_tuple(
    tracer: Tracer, table: Tensor, indices: Term, batch: int
) -> tuple[Tensor, Expression]:
    fits = (
        0 <= batch < len(indices.shape)
        and 0 <= indices.shape[-1] <= len(table.shape) - batch
        and indices.shape[:batch] == table.shape[:batch]
    )
    expect(fits, f"indices of shape {indices.shape} do not fit data of shape {table.shape}")
    *outer, length = indices.shape
    tuples = tracer.realize(indices)
    spread = (*outer, *[1] * (len(table.shape) - batch - length))
    offsets = (
        tracer.checked_offset(
            tracer.reshape(tuples.along(-1, range(at, at + 1)), spread), table, batch + at
        )
        for at in range(length)
    )
    add = functools.partial(tracer.apply, "{0} + {1}")
    starts = _starts(table, batch, batch + length, tuple(outer[batch:]))
    return starts, functools.reduce(add, offsets, tracer.apply("{0}", 0))


@lowers("Gather")
def _gather(tracer: Tracer, node: Node, data: Term, indices: Term) -> Term:
    (axis,) = normalized_axes([node.attributes["axis"]], len(data.shape))
    index = indices.number if isinstance(indices, Tensor) else None
    if index is None or not -data.shape[axis] <= index < data.shape[axis]:
        return take(tracer, data, indices, axis)
    index %= data.shape[axis]
    part = tracer.realize(data).between(axis, index, index + 1)
    return _starts(part, axis, axis + 1, indices.shape)


@lowers("GatherElements")
def _gather_elements(tracer: Tracer, node: Node, data: Term, indices: Term) -> Term:
    return tracer.look_up(*_by_element(tracer, node, tracer.realize(data), indices))


@lowers("GatherND")
def _gather_tuples(tracer: Tracer, node: Node, data: Term, indices: Term) -> Term:
    batch = node.attributes.get("batch_dims", 0)
    return tracer.look_up(*_by_tuple(tracer, tracer.realize(data), indices, batch))


def _cannot_combine(node: Node) -> str | None:
    reduction, data = node.attributes.get("reduction", "none"), node.input(0)
    if reduction not in _COMBINERS:
        return f"no kernel for the reduction {reduction!r}"
    if reduction != "none" and data and data.dtype and data.dtype.numpy.itemsize == 1:
        return "single bytes cannot be updated atomically"
    return None


@lowers("Scatter", "ScatterElements", "ScatterND", refuse=_cannot_combine)
def _scatter(tracer: Tracer, node: Node, data: Term, indices: Term, updates: Term) -> Term:
    result = tracer.assign(Tensor.new(data.dtype, data.shape), data)
    if node.op == "ScatterND":
        starts, offsets = _by_tuple(tracer, result, indices, batch=0)
    else:
        starts, offsets = _by_element(tracer, node, result, indices)
    expect(updates.shape == starts.shape, f"updates of shape {updates.shape}, not {starts.shape}")
    combine = _COMBINERS[node.attributes.get("reduction", "none")]
    tracer.assign(starts, updates, Scatter(offsets, combine))
    return result


@lowers("TensorScatter", caches={0: 0})
def _update_cache(
    tracer: Tracer, node: Node, cache: Term, update: Term, first: Term | None = None
) -> Term:
    rank = len(cache.shape)
    (axis,) = normalized_axes([node.attributes["axis"]], rank)
    result = tracer.writable(cache)
    starts = _starts(result, axis, axis + 1, update.shape[axis : axis + 1])
    fits = axis > 0 and starts.shape == update.shape and update.shape[axis] <= cache.shape[axis]
    expect(fits, f"an update of shape {update.shape} does not fit a cache of {cache.shape}")

    steps = Coordinate((update.shape[axis], *[1] * (rank - axis - 1)))
    origin = 0 if first is None else tracer.reshape(first, (cache.shape[0], *[1] * (rank - 1)))
    # In a linear cache, a negative position is out of range too.
    formula = "{0} < 0 ? {2} : {0} + {1}"
    if node.attributes["mode"] == "circular":
        formula = "floored_remainder<i64>({0} + {1}, {2})"
    places = tracer.apply(formula, origin, steps, cache.shape[axis], dtype=DataType.INT64)
    tracer.assign(starts, update, Scatter(tracer.checked_offset(places, result, axis), None))
    return result
