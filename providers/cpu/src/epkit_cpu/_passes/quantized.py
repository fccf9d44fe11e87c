"""Folding what follows a product with quantized weights into it.

Dynamic quantization spells a layer as an integer product, a Cast, a Mul by both scales and an Add
of the bias. The kernels compute `activation(sums * scales + bias + residual)`, so followers are
taken in that order.
"""

from __future__ import annotations

from epkit.sdk import DataType
from epkit_cpu._builder import constant
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._passes.followers import Result, absorb_followers, take_activation
from epkit_cpu._quantized import Slot, is_single
from epkit_cpu._steps import Routine, Step

# Per kernel, the inputs that take a bias and a residual.
_ADDENDS = {
    "IntegerConv": (Slot.BIAS, Slot.RESIDUAL),
    "IntegerMatMul": (Slot.BIAS, Slot.RESIDUAL),
    "LowBitMatMul": (2, 3),
}


def fuse_quantized_epilogues(routine: Routine) -> None:
    absorb_followers(routine, _result_of, _take)


def _result_of(step: Step) -> Result | None:
    """`None` unless the step can take more."""
    if step.kernel not in _ADDENDS:
        return None
    rank = (step.outputs[0] and step.outputs[0].rank) or 1
    if step.kernel == "LowBitMatMul":
        return Result(step.attributes.get("N", 0), rank)
    weights = step.inputs[Slot.B]
    shape = (weights and weights.shape) or ()
    if step.inputs[Slot.Y_SCALE] or not is_single(step.inputs[Slot.A_ZERO]) or len(shape) < 2:
        return None
    channels = shape[0 if step.kernel == "IntegerConv" else -1]
    return Result(channels, rank) if isinstance(channels, int) else None


def _take_scales(flow: Dataflow, step: Step, cast: Step, result: Result) -> Step | None:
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


def _take(flow: Dataflow, step: Step, follower: Step, result: Result) -> Step | None:
    if step.kernel != "LowBitMatMul" and step.inputs[Slot.B_SCALE] is None:
        return _take_scales(flow, step, follower, result)
    if follower.kernel == "Activate":
        return take_activation(step, follower)
    bias, residual = _ADDENDS[step.kernel]
    if follower.kernel != "Add" or step.inputs[residual] is not None:
        return None
    addend = follower.inputs[follower.inputs[0] is step.outputs[0]]
    as_bias = step.inputs[bias] is None and result.fits(addend, result.channels)
    step.inputs[bias if as_bias else residual] = addend
    return follower if addend and addend.dtype is DataType.FLOAT else None
