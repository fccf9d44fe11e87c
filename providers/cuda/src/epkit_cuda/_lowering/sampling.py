"""Resizing, one axis at a time. The host works out which elements each output is made of."""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.indexing import looked_up, take_known
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.tensors import Tensor
from epkit_cuda._tracing.tracer import Term, Tracer, check_size
from epkit_toolkit import resized_axes, unknown_resizing


def _unsupported(node: Node) -> str | None:
    x = node.input(0)
    if node.attributes["mode"] != "nearest" and x and x.dtype not in FLOATS:
        return f"no kernel interpolates {x.dtype}"
    return unknown_resizing(node)


@lowers("Upsample", on_host=(1,), refuse=_unsupported)
def _upsample(tracer: Tracer, node: Node, x: Term, scales: Array) -> Term:
    return _resize(tracer, node, x, None, scales)


@lowers("Resize", on_host=(1, 2, 3), refuse=_unsupported)
def _resize(
    tracer: Tracer,
    node: Node,
    x: Term,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> Term:
    axes = resized_axes(node, x.shape, roi, scales, sizes)
    check_size([axis.new_size for axis in axes])
    outside = []
    for at, axis in enumerate(axes):
        if axis.is_unchanged:
            continue
        if node.attributes["mode"] == "nearest":
            x = take_known(tracer, x, axis.nearest(), at)
        else:
            x = _interpolate(tracer, x, at, *axis.taps())
        if (beyond := axis.extrapolated()).any():
            outside.append(_along(beyond, at, x))
    for flags in outside:
        filler = float(node.attributes["extrapolation_value"])
        x = tracer.apply("{1} ? {2} : {0}", x, flags, filler)
    return x


def _interpolate(tracer: Tracer, x: Term, axis: int, indices: Array, weights: Array) -> Term:
    table = tracer.realize(x)
    total: Term = Tensor.of(0, DataType.FLOAT)
    for tap, weight in zip(indices, weights.astype(np.float32), strict=True):
        element = looked_up(tracer, table, tap, axis)
        total = tracer.apply("{0} + {1} * {2}", total, element, _along(weight, axis, x))
    return tracer.assign(Tensor.new(x.dtype, total.shape, table.order), total)


def _along(values: Array, axis: int, x: Term) -> Tensor:
    return Tensor.of(values.reshape(-1, *[1] * (len(x.shape) - axis - 1)))
