"""Fitting an operation's float constants into HTP's range, or refusing them."""

from __future__ import annotations

import math

from epkit_qnn._builder import Builder
from epkit_qnn._floats import Floats
from epkit_qnn._program import FLOAT, Operation, Tensor, Unsupported

_OFFSETTING = frozenset(
    f"ElementWise{name}" for name in ("Add", "Subtract", "Maximum", "Minimum", "Select")
)
_WITH_BIAS = frozenset(
    {"Conv2d", "Conv3d", "DepthWiseConv2d", "FullyConnected", "LayerNorm", "TransposeConv2d"}
)


def too_large(floats: Floats) -> str:
    return f"a constant is NaN or beyond {floats.largest:g}, which {floats} cannot hold"


def fit_constants(b: Builder, operation: Operation, floats: Floats, *, are_masks: bool) -> None:
    """`are_masks` says that the huge ones have been found to be masks."""
    inputs = list(operation.inputs)
    for index, tensor in enumerate(inputs):
        if tensor.contents is None or tensor.dtype != FLOAT:
            continue
        low, high = float(tensor.contents.min()), float(tensor.contents.max())
        size = max(high, -low)
        if not size <= floats.largest:
            saturated = floats.saturated(tensor.contents) if are_masks else None
            if saturated is None:
                raise Unsupported(too_large(floats))
            inputs[index] = Tensor(tensor.shape, FLOAT, contents=saturated)
        elif not 0 < size < floats.smallest or (operation.type in _WITH_BIAS and index == 2):
            continue  # What underflows beside larger numbers is lost in their rounding anyway.
        elif operation.type not in _OFFSETTING:
            raise Unsupported(f"a constant is as small as {size:.2g}, which {floats} cannot hold")
        elif low == high:  # An epsilon does no harm by vanishing, unless the result is as small.
            b.guard(operation.outputs[0], floats.smallest_divisor, math.inf, of_magnitudes=True)
    operation.inputs = tuple(inputs)
