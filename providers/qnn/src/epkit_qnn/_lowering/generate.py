"""Operators whose results are known once shapes are. They become constants of the graph.

Claiming them keeps a model's shape arithmetic from cutting it into many partitions.
"""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import Array, Value
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._program import Tensor, require
from epkit_qnn._registry import lowers
from epkit_qnn._values import fixed_shape

_MAX_ELEMENTS = 2**26


def _constant(call: Call, contents: Array) -> Tensor:
    return call.values.plain(Value.of(call.result.name, contents.astype(call.dtype.numpy)))


def _require_modest(call: Call) -> None:
    require(math.prod(call.shape) <= _MAX_ELEMENTS, "its result is too large for a constant")


@lowers("Shape")
def _shape(b: Builder, call: Call) -> Tensor:
    sizes = fixed_shape(call.value(0))[call.attribute("start") : call.attribute("end")]
    return _constant(call, np.array(sizes))


@lowers("Size")
def _size(b: Builder, call: Call) -> Tensor:
    return _constant(call, np.array(math.prod(fixed_shape(call.value(0)))))


@lowers("ConstantOfShape", constants=(0,))
def _constant_of_shape(b: Builder, call: Call) -> Tensor:
    _require_modest(call)
    return _constant(call, np.full(call.shape, np.ravel(call.attribute("value", 0))[0]))


@lowers("Range", constants=(0, 1, 2))
def _range(b: Builder, call: Call) -> Tensor:
    _require_modest(call)
    return _constant(call, call.numbers(0)[0] + np.arange(call.shape[0]) * call.numbers(2)[0])


@lowers("EyeLike")
def _eye_like(b: Builder, call: Call) -> Tensor:
    _require_modest(call)
    rows, columns = call.shape
    return _constant(call, np.eye(rows, columns, call.attribute("k")))
