"""Operators that make a tensor from a few numbers.

All but OneHot become constants of the graph. Claiming them keeps a model's shape arithmetic from
cutting it into many partitions.
"""

from __future__ import annotations

import math

import numpy as np

from epkit_qnn._axes import with_size
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import take
from epkit_qnn._program import BOOL, INT, Tensor, require
from epkit_qnn._registry import lowers

_MAX_ELEMENTS = 2**26


def _require_small(call: Call) -> None:
    require(math.prod(call.shape) <= _MAX_ELEMENTS, "its result is too large for a constant")


@lowers("ConstantOfShape", constants=(0,))
def _constant_of_shape(b: Builder, call: Call) -> Tensor:
    _require_small(call)
    return call.constant_result(np.full(call.shape, np.ravel(call.attribute("value", 0))[0]))


@lowers("Range", constants=(0, 1, 2))
def _range(b: Builder, call: Call) -> Tensor:
    _require_small(call)
    return call.constant_result(call.numbers(0)[0] + np.arange(call.shape[0]) * call.numbers(2)[0])


@lowers("EyeLike")
def _eye_like(b: Builder, call: Call) -> Tensor:
    _require_small(call)
    rows, columns = call.shape
    return call.constant_result(np.eye(rows, columns, call.attribute("k")))


@lowers("OneHot", constants=(1,), since=11)
def _one_hot(b: Builder, call: Call) -> Tensor:
    indices, choices, shape = b.cast(call[0], INT), call[2], call.shape
    require(choices.shape == (2,) and choices.dtype != BOOL, "it needs a pair of numbers to write")
    axis = call.axis(len(shape))
    depth = shape[axis]
    wrapped = b.select(b.elementwise("Less", indices, 0), b.add(indices, depth), indices)
    classes = np.arange(depth, dtype=INT).reshape(with_size((1,) * len(shape), axis, depth))
    hot = b.elementwise("Equal", b.reshape(wrapped, with_size(shape, axis, 1)), b.constant(classes))
    return b.select(hot, take(b, choices, 0, range(1, 2)), take(b, choices, 0, range(1)))
