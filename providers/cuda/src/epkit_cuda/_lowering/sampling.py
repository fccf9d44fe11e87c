"""Resizing and sampling.

Resizing goes one axis at a time, and the host works out which elements each output is made of.
"""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.indexing import looked_up, take_known
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Table
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer, check_size
from epkit_toolkit import attributes_of, resized_axes, unknown_resizing

_TAPS = {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4}
_PADDINGS = {"zeros": "kZeros", "border": "kBorder", "reflection": "kReflection"}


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


def _unusual_grid(node: Node) -> str | None:
    attributes, (x, grid) = attributes_of(node), node.reads()
    if attributes["mode"] not in _TAPS or attributes["padding_mode"] not in _PADDINGS:
        return "no kernel for this mode of sampling or of padding"
    if grid.dtype not in FLOATS or x.rank not in (3, 4, 5):
        return "only grids of float32 or narrower, over 1 to 3 axes, have a kernel"
    return None


@lowers("GridSample", "com.microsoft.GridSample", types=FLOATS, refuse=_unusual_grid)
def _grid_sample(tracer: Tracer, node: Node, x: Term, grid: Term) -> Term:
    images, units = tracer.realize(x), tracer.realize(grid)
    batch, channels, *sizes = x.shape
    fits = len(grid.shape) == len(x.shape) and (grid.shape[0], grid.shape[-1]) == (
        batch,
        len(sizes),
    )
    expect(fits, f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    shape = (batch, channels, *grid.shape[1:-1])
    expect(0 in shape or 0 not in sizes, "an empty image cannot be sampled")

    planes = images.view(shape, (*images.strides[:2], *[0] * len(sizes)))
    operands: list[Term | Table | int] = [Table(planes)]
    for index, axis in enumerate(reversed(range(2, len(shape)))):  # Coordinates go from x to z.
        coordinates = units.along(-1, range(index, index + 1)).moved(-1, 1)
        operands += [coordinates, x.shape[axis], images.strides[axis]]
    attributes = attributes_of(node)
    taps, padding = _TAPS[attributes["mode"]], _PADDINGS[attributes["padding_mode"]]
    aligns = "true" if attributes["align_corners"] else "false"
    arguments = ", ".join(f"{{{index}}}" for index in range(len(operands)))
    formula = f"Sampler<{taps}, Padding::{padding}, {aligns}>::read({arguments})"
    return tracer.assign(Tensor.new(x.dtype, shape, images.order), tracer.apply(formula, *operands))


def _along(values: Array, axis: int, x: Term) -> Tensor:
    return Tensor.of(values.reshape(-1, *[1] * (len(x.shape) - axis - 1)))
