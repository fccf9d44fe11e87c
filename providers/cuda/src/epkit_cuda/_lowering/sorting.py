"""TopK, as a merge sort that drops what cannot be among the first k."""

from __future__ import annotations

import math

from epkit.sdk import Array, DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import C_TYPES, TOP_K_FAN_IN
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.tensors import Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import normalized_axes


@lowers("TopK", types=C_TYPES.keys() - {DataType.BOOL}, on_host=(1,))
def _top_k(tracer: Tracer, node: Node, x: Term, wanted: Array) -> list[Term]:
    (axis,) = normalized_axes([node.attributes["axis"]], len(x.shape))
    length, others = x.shape[axis], (*x.shape[:axis], *x.shape[axis + 1 :])
    fits = wanted.size == 1 and 0 <= wanted.item() <= length
    expect(fits, f"k must be one number from 0 to the axis's size, not {wanted}")
    k, lines = wanted.item(), math.prod(others)
    if k == 0 or lines == 0:
        shape = (*others[:axis], k, *others[axis:])
        return [tracer.full(0, dtype, shape) for dtype in (x.dtype, DataType.INT64)]

    kernel, largest = kernels.top_k(x.dtype), node.attributes.get("largest", 1) != 0
    values = tracer.dense(x, (*(each for each in range(len(x.shape)) if each != axis), axis))
    source: Argument = (values, None, length, 1, 1)
    span = 1
    while True:
        blocks = count_pieces(values.size, kernel.threads)
        span *= TOP_K_FAN_IN
        runs = (1 if span >= length else count_pieces(length, span), min(k, span))
        values, indices = (Tensor.new(each, (lines, *runs)) for each in (x.dtype, DataType.INT64))
        target = (values, indices, *runs, span)
        tracer.launch(kernel, blocks, (source, target, lines, length, largest), values)
        if span >= length:
            return [tracer.shaped(each, (*others, k)).moved(-1, axis) for each in (values, indices)]
        source = target
