"""Folding what follows a product or a convolution into it.

The kernels compute `activation(product * scale + bias + residual)`, with the scale already in their
packed weights, so followers are taken in that order.
"""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_cpu._builder import constant
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._passes.followers import Result, absorb_followers, take_activation
from epkit_cpu._steps import Routine, Step

_WEIGHTS, _BIAS, _RESIDUAL = 1, 2, 3


def fuse_epilogues(routine: Routine) -> None:
    absorb_followers(routine, _result_of, _take)


def _result_of(step: Step) -> Result | None:
    """`None` unless the step has constant float weights and can take more."""
    if step.kernel not in ("Conv", "MatMul"):
        return None
    weights = step.input(_WEIGHTS)
    if weights is None or not weights.is_constant or weights.dtype is not DataType.FLOAT:
        return None
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    if step.kernel == "Conv":
        return Result(shape[0], len(shape)) if len(shape) >= 3 else None
    if len(shape) != 2:
        return None
    rank = step.outputs[0] and step.outputs[0].rank
    return Result(shape[0] if step.attributes.get("transB") else shape[1], rank or 1)


def _take(flow: Dataflow, step: Step, follower: Step, result: Result) -> Step | None:
    if follower.kernel == "Activate":
        return take_activation(step, follower)
    step.inputs += [None] * (_RESIDUAL + 1 - len(step.inputs))
    if step.inputs[_RESIDUAL] is not None:
        return None
    value = step.outputs[0]
    if (affine := _as_affine(follower, value, result)) and _fold(step, *affine, result):
        return follower
    if follower.kernel != "Add":
        return None
    residual = step.inputs[_RESIDUAL] = follower.inputs[follower.inputs[0] is value]
    return follower if residual and residual.dtype is DataType.FLOAT else None


def _as_affine(step: Step, x: Value | None, result: Result) -> tuple[Array, Array] | None:
    """The factor and the shift, per channel, if the step is that and no more."""
    if step.kernel == "ChannelAffine":
        along_channels = x and x.rank and step.attributes["axis"] == x.rank - 1
        if not along_channels or any(v and v.shape != (result.channels,) for v in step.inputs[1:]):
            return None
        factor, shift = (_per_channel(value, result) for value in step.inputs[1:])
        return None if factor is None or shift is None else (factor, shift)
    if step.kernel not in ("Add", "Sub", "Mul", "Div"):
        return None
    comes_first = step.inputs[0] is x
    other = _per_channel(step.inputs[comes_first], result)
    if other is None or (step.kernel in ("Sub", "Div") and not comes_first):
        return None
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    if step.kernel == "Div":
        with np.errstate(all="ignore"):
            return one / other, zero
    return {"Add": (one, other), "Sub": (one, -other), "Mul": (other, zero)}[step.kernel]


def _per_channel(value: Value | None, result: Result) -> Array | None:
    """A float constant that varies along the channels at most, and adds no axis."""
    contents = value.constant if value and result.fits(value, 1, result.channels) else None
    return None if contents is None else contents.ravel()


def _fold(step: Step, factor: Array, shift: Array, result: Result) -> bool:
    bias = step.inputs[_BIAS]
    if bias is not None and (bias.shape != (result.channels,) or not bias.is_constant):
        return False
    with np.errstate(all="ignore"):
        scale = step.attributes.get("scale", 1) * factor
        shift = shift + (0 if bias is None else np.asarray(bias.constant) * factor)
    # A scale near the ends of float's range could overflow, or flush, single weights.
    if not np.all((scale == 0) | ((np.abs(scale) > 1e-12) & (np.abs(scale) < 1e12))):
        return False
    if np.any(factor != 1):
        step.attributes["scale"] = np.broadcast_to(scale, result.channels).astype(np.float32)
    step.inputs[_BIAS] = constant(np.broadcast_to(shift, result.channels), DataType.FLOAT)
    return True
