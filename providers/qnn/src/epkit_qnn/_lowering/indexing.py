"""Gathering and scattering by indices that may be known only at run time."""

from __future__ import annotations

import math

import numpy as np

from epkit_qnn._axes import around, with_size
from epkit_qnn._builder import Builder, origin
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import gather, take
from epkit_qnn._program import BOOL, FLOAT, INT, Tensor, require
from epkit_qnn._registry import lowers

_REDUCTIONS = {"none": 0, "add": 1, "mul": 2}


def _checked(b: Builder, indices: Tensor, size: int) -> Tensor:
    """Checked, non-negative indices. QNN mishandles negative ones, and checks no bounds."""
    b.guard(indices, -size, size - 1, of_indices=True)
    wrapped = b.select(b.elementwise("Less", indices, 0), b.add(indices, size), indices)
    # A feed is checked before the run. What the graph computes is checked only after it.
    return b.clip(wrapped, 0, size - 1) if origin(indices).producer else wrapped


def _rows(b: Builder, table: Tensor, indices: Tensor) -> Tensor:
    """Rows of a matrix. HTP gathers wrongly along an inner axis, so all gathers use this."""
    if table.dtype == BOOL:
        return b.cast(_rows(b, b.cast(table, INT), indices), BOOL)
    return gather(b, table, b.reshape(indices, [indices.size]), 0)


def _require_addressable(b: Builder, count: int) -> None:
    require(count < (2**31 if b.on_htp else 2**24), "it has too many elements to index")


def _element_offsets(b: Builder, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Where in the flattened data the indices of a GatherElements or ScatterElements point."""
    _require_addressable(b, data.size)
    require(indices.rank == data.rank, "its indices and its data differ in rank")
    others = with_size(indices.shape, axis, 1)
    require(np.less_equal(others, data.shape).all(), "its indices are larger than its data")
    starts = np.ravel_multi_index(tuple(np.indices(others)), data.shape)
    steps = b.scale(_checked(b, indices, data.shape[axis]), math.prod(data.shape[axis + 1 :]))
    return b.add(steps, b.constant(starts, INT))


def _tuple_offsets(
    b: Builder, data: Tensor, indices: Tensor, batch_rank: int
) -> tuple[Tensor, int]:
    """For GatherND and ScatterND: the row for each tuple of indices, and the number of rows."""
    require(indices.rank > batch_rank and indices.size, "it has no tuples of indices")
    depth, batches = indices.shape[-1], math.prod(data.shape[:batch_rank])
    require(batch_rank + depth <= data.rank, "its tuples of indices are too long")
    require(indices.shape[:batch_rank] == data.shape[:batch_rank], "its batch axes differ")
    rows = math.prod(data.shape[: batch_rank + depth])
    _require_addressable(b, rows)
    tuples = b.reshape(indices, (batches, indices.size // batches // depth, depth))
    offsets = b.constant(np.arange(batches).reshape(-1, 1, 1), INT)
    for position, size in enumerate(data.shape[batch_rank : batch_rank + depth]):
        column = take(b, tuples, 2, range(position, position + 1))
        offsets = b.add(b.mul(offsets, size), _checked(b, column, size))
    return offsets, rows


def _scatter(b: Builder, call: Call, offsets: Tensor, rows: int) -> Tensor:
    data, reduction = call[0], call.attribute("reduction", "none")
    require(reduction in _REDUCTIONS, f"QNN cannot scatter with the reduction {reduction!r}")
    require(data.dtype == FLOAT or reduction == "none", "QNN cannot combine scattered integers")
    require(data.size, "QNN cannot handle a tensor with no elements")
    width = data.size // rows
    inputs = [
        b.reshape(data, (rows, width)),
        b.reshape(offsets, (offsets.size, 1)),
        b.reshape(call[2], (offsets.size, width)),
    ]
    return b.reshape(b.op("ScatterNd", inputs, reduction=_REDUCTIONS[reduction]), data.shape)


@lowers("Gather", on_codes=True)
def _gather(b: Builder, call: Call) -> Tensor:
    data, axis = call[0], call.axis(call[0].rank)
    outer, size, inner = around(data.shape, axis)
    indices = _checked(b, call[1], size)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    if indices.contents is not None:
        picks = indices.contents.ravel().tolist()
        single = range(picks[0], picks[0] + 1) if len(picks) == 1 else None
        return b.reshape(take(b, data, axis, single or picks), shape)
    table = b.transpose(b.reshape(data, (outer, size, inner)), (1, 0, 2))
    rows = _rows(b, b.reshape(table, (size, outer * inner)), indices)
    return b.reshape(b.transpose(b.reshape(rows, (indices.size, outer, inner)), (1, 0, 2)), shape)


@lowers("GatherElements")
def _gather_elements(b: Builder, call: Call) -> Tensor:
    data, indices = call[0], call[1]
    require(indices.size and data.size, "QNN cannot handle a tensor with no elements")
    offsets = _element_offsets(b, data, indices, call.axis(data.rank))
    return b.reshape(_rows(b, b.reshape(data, (data.size, 1)), offsets), indices.shape)


@lowers("GatherND")
def _gather_nd(b: Builder, call: Call) -> Tensor:
    data = call[0]
    require(data.size, "QNN cannot handle a tensor with no elements")
    offsets, rows = _tuple_offsets(b, data, call[1], call.attribute("batch_dims", 0))
    return b.reshape(_rows(b, b.reshape(data, (rows, data.size // rows)), offsets), call.shape)


@lowers("ScatterElements", "Scatter")
def _scatter_elements(b: Builder, call: Call) -> Tensor:
    data, indices = call[0], call[1]
    require(indices.size and data.size, "QNN cannot handle a tensor with no elements")
    return _scatter(b, call, _element_offsets(b, data, indices, call.axis(data.rank)), data.size)


@lowers("ScatterND")
def _scatter_nd(b: Builder, call: Call) -> Tensor:
    require(call[0].size, "QNN cannot handle a tensor with no elements")
    return _scatter(b, call, *_tuple_offsets(b, call[0], call[1], 0))
