"""The caches of keys and values that GroupQueryAttention keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import pack_width
from epkit_cuda._tracing.launches import Argument, Special
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer, has_aligned_rows


def append(
    tracer: Tracer, pasts: Sequence[Term | None], added: Sequence[Tensor], places: Term, total: int
) -> list[Tensor]:
    """The keys and the values, at least `total` long, with the added tokens in their places.

    `places` has the axes (batch, token), and those of each batch are consecutive.
    """
    batch, heads, tokens, depth = shape = added[0].shape
    dtype = added[0].dtype
    caches = [tracer.realize(each or Tensor.new(dtype, (batch, heads, 0, depth))) for each in pasts]
    cached = caches[0].shape[2] if len(caches[0].shape) == 4 else 0
    for cache, new in zip(caches, added, strict=True):
        fits = cache.shape == (batch, heads, cached, depth) and new.shape == shape
        fits = fits and cache.dtype is new.dtype is dtype
        expect(fits, f"a cache of {cache.shape} does not fit {new.shape}")

    if total > cached:
        shape = (batch, heads, total, depth)
        presents = [Tensor.new(dtype, shape) for _ in caches]
    else:
        presents = caches = [tracer.writable(each) for each in caches]
    capacity, count = presents[0].shape[2], math.prod(shape)
    site = tracer.index_check(capacity, places)
    if count:
        width = pack_width(dtype, depth)
        if not all(has_aligned_rows(each, width) for each in (*caches, *added) if each.size):
            width = 1
        operands: list[Argument] = [
            [(each if each.size else None, *each.strides) for each in group]
            for group in zip(caches, added, presents, strict=True)
        ]
        numbers = (tokens, cached, capacity, site)
        arguments = (*operands, shape, count, tracer.dense(places), *numbers, Special.FAULT_ADDRESS)
        kernel = kernels.append(dtype, width)
        tracer.launch(kernel, count_pieces(count // width, kernel.threads), arguments, presents[0])
    return presents
