"""Matrix products and convolutions."""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.operators.registry import Call, rule
from epkit_tools.conformance._graphs.operators.windows import windows

# Fast methods, such as Winograd's, add a pixel's neighbours with large factors and subtract them
# again. So each pixel may have the rounding error of one this many times the typical size.
_FAST_METHOD_NOISE = 4


@rule("MatMul")
def matmul(call: Call, a: Bounds, b: Bounds) -> Bounds:
    return call.math.product(np.matmul, a, b, a.shape[-1])


@rule("Gemm")
def _gemm(call: Call, a: Bounds, b: Bounds, c: Bounds | None = None) -> Bounds:
    a = a.map(np.transpose) if call.get("transA") else a
    b = b.map(np.transpose) if call.get("transB") else b
    product = call.math.scale(matmul(call, a, b), call.get("alpha", 1))
    return call.math.add(product, call.math.scale(c, call.get("beta", 1))) if c else product


@rule("Conv")
def conv(call: Call, x: Bounds, weights: Bounds, bias: Bounds | None = None) -> Bounds:
    groups, kernel = call.get("group", 1), weights.shape[2:]
    depth = math.prod(weights.shape[1:])

    def convolve(image: Array, filters: Array) -> Array:
        patches = windows(call, image, kernel, 0)
        batch, sizes = len(image), patches.shape[2 : image.ndim]
        patches = np.moveaxis(patches, range(image.ndim, patches.ndim), range(2, image.ndim))
        columns = patches.reshape(batch, groups, depth, -1)
        return np.asarray(filters.reshape(groups, -1, depth) @ columns).reshape(batch, -1, *sizes)

    noise = _FAST_METHOD_NOISE * _ordinary_size(x) if math.prod(kernel) > 1 else 0
    result = call.math.product(convolve, x, weights, depth, noise)
    if bias is None:
        return result
    return call.math.add(result, bias.map(lambda end: end.reshape(-1, *[1] * len(kernel))))


def _ordinary_size(x: Bounds) -> float:
    """The typical magnitude, which a few outliers do not affect."""
    sizes = x.magnitude[x.magnitude > 0]
    rank = sizes.size * 3 // 4
    return float(np.partition(sizes, rank)[rank]) if sizes.size else 0
