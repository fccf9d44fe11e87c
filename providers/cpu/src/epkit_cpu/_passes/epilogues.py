"""Fusing a float product or convolution with the elementwise steps after it.

The kernels compute `activation(product * scale + bias + residual)`, with the scale already in their
packed weights, so followers are absorbed in that order.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_cpu._builder import constant
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Activate, Add, ChannelAffine, Conv, Div, MatMul, Mul, Sub
from epkit_cpu._passes.dataflow import Dataflow, other_operand
from epkit_cpu._passes.followers import Result, absorb_followers, take_activation
from epkit_cpu._steps import Routine, Step

_Product: TypeAlias = Conv | MatMul


def fuse_epilogues(routine: Routine) -> None:
    absorb_followers(routine, (Conv, MatMul), _result_of, _take)


def _result_of(step: Step[_Product]) -> Result | None:
    """`None` unless the step has constant float weights."""
    product = step.kernel
    weights = product.weights if isinstance(product, Conv) else product.b
    if not weights.is_constant or weights.dtype is not DataType.FLOAT:
        return None
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    if isinstance(product, Conv):
        return Result(shape[0], len(shape)) if len(shape) >= 3 else None
    if len(shape) != 2:
        return None
    rank = step.output and step.output.rank
    return Result(shape[0] if product.transB else shape[1], rank or 1)


def _take(
    flow: Dataflow, step: Step[_Product], follower: Step[Kernel], result: Result
) -> Step[Kernel] | None:
    product, kernel = step.kernel, follower.kernel
    if isinstance(kernel, Activate):
        take_activation(product, kernel)
        return follower
    if product.residual is not None:
        return None
    if (affine := _as_affine(kernel, step.output, result)) and _fold(product, *affine, result):
        return follower
    if not isinstance(kernel, Add):
        return None
    product.residual = other_operand(kernel, step.output)
    return follower if product.residual.dtype is DataType.FLOAT else None


def _as_affine(kernel: Kernel, x: Value | None, result: Result) -> tuple[Array, Array] | None:
    """The factor and the shift for each channel, if the kernel computes `x * factor + shift`."""
    if isinstance(kernel, ChannelAffine):
        along_channels = x and x.rank and kernel.axis == x.rank - 1
        if not along_channels or {kernel.factor.shape, kernel.shift.shape} != {(result.channels,)}:
            return None
        factor, shift = _per_channel(kernel.factor, result), _per_channel(kernel.shift, result)
        return None if factor is None or shift is None else (factor, shift)
    if not isinstance(kernel, Add | Sub | Mul | Div):
        return None
    other = _per_channel(other_operand(kernel, x), result)
    if other is None or (isinstance(kernel, Sub | Div) and kernel.a is not x):
        return None
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    match kernel:
        case Add():
            return one, other
        case Sub():
            return one, -other
        case Mul():
            return other, zero
        case Div():
            with np.errstate(all="ignore"):
                return one / other, zero


def _per_channel(value: Value, result: Result) -> Array | None:
    """The contents of a float constant that varies at most along the channels, and adds no axis."""
    contents = value.constant if result.fits(value, 1, result.channels) else None
    return None if contents is None else contents.ravel()


def _fold(product: _Product, factor: Array, shift: Array, result: Result) -> bool:
    """Fold `* factor + shift` into the product's scale and bias. Returns whether it could."""
    bias = product.bias
    if bias is not None and (bias.shape != (result.channels,) or not bias.is_constant):
        return False
    with np.errstate(all="ignore"):
        scale = factor if product.scale is None else product.scale * factor
        shift = shift + (0 if bias is None else np.asarray(bias.constant) * factor)
    # A scale near the ends of float's range could overflow, or flush, single weights.
    if not np.all((scale == 0) | ((np.abs(scale) > 1e-12) & (np.abs(scale) < 1e12))):
        return False
    if np.any(factor != 1):
        product.scale = np.broadcast_to(scale, result.channels).astype(np.float32)
    product.bias = constant(np.broadcast_to(shift, result.channels), DataType.FLOAT)
    return True
