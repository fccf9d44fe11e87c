"""Folding what follows a product with quantized weights into it.

Dynamic quantization spells a layer as an integer product, a Cast, a Mul by both scales and an Add
of the bias. The kernels compute `activation(sums * scales + bias + residual)`, so followers are
taken in that order.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from epkit.sdk import DataType, Value
from epkit_cpu._builder import constant
from epkit_cpu._passes.dataflow import Dataflow, absorb
from epkit_cpu._quantized import Slot, is_single
from epkit_cpu._steps import Routine, Step

# Per kernel, the inputs that take a bias and a residual.
_ADDENDS = {
    "IntegerConv": (Slot.BIAS, Slot.RESIDUAL),
    "IntegerMatMul": (Slot.BIAS, Slot.RESIDUAL),
    "LowBitMatMul": (2, 3),
}


class _Result(NamedTuple):
    """What is certain about a step's result. Its channels are along the last axis."""

    channels: int
    least_rank: int

    def fits(self, value: Value | None, *lengths: int) -> bool:
        """Whether `value` is float, adds no axis, and has one of `lengths` along the channels."""
        if value is None or value.dtype is not DataType.FLOAT or value.shape is None:
            return False
        *leading, last = value.shape or (1,)
        return len(leading) < self.least_rank and set(leading) <= {1} and last in lengths


def fuse_quantized_epilogues(routine: Routine) -> None:
    flow = Dataflow(routine)
    for step in routine.steps:
        result = _result_of(step)
        follower = flow.sole_reader(step.outputs[0]) if result else None
        if result is None or follower is None:
            continue
        fused = dataclasses.replace(step, inputs=step.inputs[:], attributes=dict(step.attributes))
        if step.kernel != "LowBitMatMul" and step.inputs[Slot.B_SCALE] is None:
            follower = _take_scales(flow, fused, follower, result)
        elif not _take(fused, follower, result):
            follower = None
        # The follower becomes the fused step, and so gets its own turn later in this loop.
        if follower:
            absorb(fused, follower)


def _result_of(step: Step) -> _Result | None:
    """`None` unless the step can take more."""
    if step.kernel not in _ADDENDS or "activation" in step.attributes:
        return None
    rank = (step.outputs[0] and step.outputs[0].rank) or 1
    if step.kernel == "LowBitMatMul":
        return _Result(step.attributes.get("N", 0), rank)
    weights = step.inputs[Slot.B]
    shape = (weights and weights.shape) or ()
    if step.inputs[Slot.Y_SCALE] or not is_single(step.inputs[Slot.A_ZERO]) or len(shape) < 2:
        return None
    channels = shape[0 if step.kernel == "IntegerConv" else -1]
    return _Result(channels, rank) if isinstance(channels, int) else None


def _take_scales(flow: Dataflow, step: Step, cast: Step, result: _Result) -> Step | None:
    """Take a Cast to float, and the Mul after it if that scales whole channels. Gives the last."""
    if cast.kernel != "Cast" or cast.attributes["to"] != DataType.FLOAT:
        return None
    step.inputs[Slot.B_SCALE] = constant(1, DataType.FLOAT)
    product = flow.sole_reader(cast.outputs[0], "Mul")
    scale = product.inputs[product.inputs[0] is cast.outputs[0]] if product else None
    if product is None or scale is None:
        return cast
    if (source := flow.producer(scale, "Mul")) and flow.sole_reader(scale):
        for single, other in (source.inputs, source.inputs[::-1]):
            if result.fits(single, 1) and result.fits(other, 1, result.channels):
                step.inputs[Slot.A_SCALE], step.inputs[Slot.B_SCALE] = single, other
                step.nodes += source.nodes + cast.nodes
                return product
    if not result.fits(scale, 1, result.channels):
        return cast
    step.inputs[Slot.B_SCALE] = scale
    step.nodes += cast.nodes
    return product


def _take(step: Step, follower: Step, result: _Result) -> bool:
    if follower.kernel == "Activate":
        step.attributes |= {k: v for k, v in follower.attributes.items() if "activation" in k}
        return True
    bias, residual = _ADDENDS[step.kernel]
    if follower.kernel != "Add" or step.inputs[residual] is not None:
        return False
    addend = follower.inputs[follower.inputs[0] is step.outputs[0]]
    as_bias = step.inputs[bias] is None and result.fits(addend, result.channels)
    step.inputs[bias if as_bias else residual] = addend
    return addend is not None and addend.dtype is DataType.FLOAT
