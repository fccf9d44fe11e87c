"""Operators that make a tensor from a few numbers."""

from __future__ import annotations

import math

import numpy as np

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops.dims import (
    as_dims,
)
from epkit_graph.ops.facts import (
    Dims,
    Entries,
    Inputs,
    Size,
    contents_of,
    dims_of,
    vector_of,
)
from epkit_graph.ops.rule import Rule, Rules, bounded


def range_length(start: float, limit: float, delta: float) -> int:
    """The number of elements that Range gives."""
    if isinstance(delta, int) and delta:
        return max(0, -((start - limit) // delta))  # type: ignore[return-value]
    if delta == 0 or not math.isfinite(steps := (limit - start) / delta):
        raise InvalidInput(f"there is no range from {start} to {limit} in steps of {delta}")
    return max(0, math.ceil(steps))


def _range_shape(node: Node, inputs: Inputs) -> Dims | None:
    bounds = [fact.entries[0] if fact and fact.entries else None for fact in inputs]
    if bounds[0] == 0 and bounds[2] == 1 and isinstance(bounds[1], Size):
        return (bounds[1],)
    scalars = [contents_of(inputs, index) for index in range(3) if dims_of(inputs, index) == ()]
    arrays = [array for array in scalars if array is not None]
    if len(arrays) < 3:
        return (Size(),)
    is_integer = arrays[0].dtype.kind == "i"
    start, limit, delta = (int(array) if is_integer else float(array) for array in arrays)
    try:
        length = range_length(start, limit, delta)
    except InvalidInput:
        return (Size(),)
    # Very close to a whole number, the count depends on the precision it is computed in.
    steps = (limit - start) / delta
    is_close_call = 0 < abs(steps - round(steps)) <= abs(steps) * 1e-6
    is_certain = is_integer or (arrays[0].itemsize >= 4 and not is_close_call)
    return (length if is_certain else Size(),)


def _compute_range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    (length,) = bounded([range_length(start.item(), limit.item(), delta.item())])
    return np.asarray(start.item() + np.arange(length) * delta.item(), start.dtype)


def _filled_shape(node: Node, inputs: Inputs) -> Dims | None:
    return as_dims(vector_of(inputs, 0))


def _filled_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    value = node.attributes.get("value")
    return (value.item(),) * length if isinstance(value, np.ndarray) and value.size == 1 else None


def _compute_filled(node: Node, shape: Array) -> Array:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    return np.full(bounded(shape.ravel().tolist()), value.item(), value.dtype)


RULES: Rules = {
    "ConstantOfShape": Rule(shape=_filled_shape, entries=_filled_entries, compute=_compute_filled),
    "OneHot": Rule(shaping_inputs=(1,)),
    "Range": Rule(shape=_range_shape, compute=_compute_range),
}
