"""Softmax and the normalisations."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from epkit_qnn._axes import to_end
from epkit_qnn._builder import Builder
from epkit_qnn._floats import BFLOAT16
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.elementwise import divide
from epkit_qnn._lowering.movement import as_matrix, expand
from epkit_qnn._lowering.reduce import log_sum_exp, norm, reduce
from epkit_qnn._program import FLOAT, Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import inverse_order


def layer_norm(
    b: Builder,
    x: Tensor,
    axis: int,
    epsilon: float,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    centered: bool = True,
) -> Tensor:
    """Over the axes from `axis` on. What QNN's operator cannot take is applied after it."""
    if not b.on_htp:  # The CPU backend's operators treat epsilon otherwise than ONNX.
        axes = range(axis, x.rank)
        x = b.sub(x, reduce(b, "Mean", x, axes)) if centered else x
        x = b.mul(x, _inverse_root_mean_square(b, x, axes, epsilon))
        x = b.mul(x, scale) if scale else x
        return b.add(x, bias) if bias else x
    trailing = x.shape[axis:]
    width = math.prod(trailing)
    # Given rows along any other axis, HTP rearranges them, and garbles a broadcast that feeds them.
    rows = b.reshape(x, (math.prod(x.shape[:axis]), 1, 1, width))

    def fused(operand: Tensor | None) -> Tensor | None:
        if operand is None or operand.contents is None or operand.rank > len(trailing):
            return None
        return b.reshape(
            operand if operand.size == width else expand(b, operand, trailing), [width]
        )

    gain = fused(scale)
    # HTP's RmsNorm is wrong with a bias that is not zero.
    shift = fused(bias) if centered and (gain or not scale) else None
    inputs = [rows, gain or b.constant(np.ones(width, FLOAT))]
    if shift or not x.quantization:
        inputs.append(shift or b.constant(np.zeros(width, FLOAT)))
    kind = "LayerNorm" if centered else "RmsNorm"
    y = b.reshape(b.op(kind, inputs, epsilon=float(epsilon), axes=[3]), x.shape)
    y = b.mul(y, scale) if scale and not gain else y
    return b.add(y, bias) if bias and not shift else y


def _inverse_root_mean_square(b: Builder, x: Tensor, axes: range, epsilon: float) -> Tensor:
    return b.elementwise("Rsqrt", b.add(reduce(b, "Mean", b.mul(x, x), axes), epsilon))


def _per_channel(b: Builder, vector: Tensor, x: Tensor) -> Tensor:
    channels = x.shape[1] if x.rank > 1 else 1
    require(vector.shape == (channels,), "a parameter does not fit its channels")
    return b.reshape(vector, (channels,) + (1,) * (x.rank - 2))


@lowers("Softmax", floats_only=True, on_codes=True)
def _softmax(b: Builder, call: Call) -> Tensor:
    """Along the last axis, the only one that HTP takes."""
    x, axis = call[0], call.axis(call[0].rank)
    if call.node.version < 13:
        return b.reshape(b.op("Softmax", [as_matrix(b, x, axis)], axis=1), x.shape)
    order = to_end(x.rank, axis)
    moved = b.transpose(x, order)
    lines = moved if 2 <= x.rank <= 4 else as_matrix(b, moved, x.rank - 1)
    result = b.op("Softmax", [lines], axis=lines.rank - 1)
    return b.transpose(b.reshape(result, moved.shape), inverse_order(order))


@lowers("LogSoftmax", floats_only=True)
def _log_softmax(b: Builder, call: Call) -> Tensor:
    """Spelt out, since HTP's own operator is 2% off, and wrong for a single class."""
    x, axis = call[0], call.axis(call[0].rank)
    axes = range(axis, x.rank if call.node.version < 13 else axis + 1)
    shifted = b.sub(x, reduce(b, "Max", x, axes))
    return b.sub(shifted, log_sum_exp(b, shifted, axes))


@lowers("LayerNormalization", floats_only=True, on_codes=True)
def _layer_normalization(b: Builder, call: Call) -> Sequence[Tensor]:
    x, axis, epsilon = call[0], call.axis(call[0].rank), call.attribute("epsilon")
    y = layer_norm(b, x, axis, epsilon, call[1], call.get(2))
    if not any(call.node.outputs[1:]):
        return [y]
    mean = reduce(b, "Mean", x, range(axis, x.rank))
    return y, mean, _inverse_root_mean_square(b, b.sub(x, mean), range(axis, x.rank), epsilon)


@lowers("RMSNormalization", "SimplifiedLayerNormalization", floats_only=True)
def _rms_normalization(b: Builder, call: Call) -> Tensor:
    require(call.node.output(1) is None, "QNN's RmsNorm gives no statistics")
    axis, epsilon = call.axis(call[0].rank), call.attribute("epsilon")
    return layer_norm(b, call[0], axis, epsilon, call[1], centered=False)


@lowers("epkit.fused.Normalization", floats_only=True)
def _fused_normalization(b: Builder, call: Call) -> Tensor:
    axis, epsilon = call.axis(call[0].rank), call.attribute("epsilon")
    centered = bool(call.attribute("centered"))
    return layer_norm(b, call[0], axis, epsilon, call.get(1), call.get(2), centered=centered)


@lowers("BatchNormalization", floats_only=True, since=7)
def _batch_normalization(b: Builder, call: Call) -> Tensor:
    require(not call.attribute("training_mode"), "QNN has no training mode")
    x = call[0]
    scale, bias, mean, variance = (_per_channel(b, call[index], x) for index in range(1, 5))
    gain = b.mul(scale, b.elementwise("Rsqrt", b.add(variance, call.attribute("epsilon"))))
    return b.add(b.mul(x, gain), b.sub(bias, b.mul(mean, gain)))


@lowers("InstanceNormalization", "GroupNormalization", floats_only=True)
def _group_normalization(b: Builder, call: Call) -> Tensor:
    x = call[0]
    require(x.rank >= 2 and x.size, "it needs a batch of channels")
    count = call.attribute("num_groups", x.shape[1])
    require(count > 0 and x.shape[1] % count == 0, "its groups do not divide its channels")
    groups = b.reshape(x, (x.shape[0], count, x.size // x.shape[0] // count))
    y = b.reshape(layer_norm(b, groups, 2, call.attribute("epsilon")), x.shape)
    return b.add(b.mul(y, _per_channel(b, call[1], x)), _per_channel(b, call[2], x))


@lowers("MeanVarianceNormalization", floats_only=True, since=9)
def _mean_variance_normalization(b: Builder, call: Call) -> Tensor:
    """Its function body adds 1e-9 to the deviation, which float16 would lose."""
    x = call[0]
    require(b.floats is not BFLOAT16, "HTP's LayerNorm needs a larger epsilon in bfloat16")
    given = call.attribute("axes")
    require(given and -x.rank <= min(given) <= max(given) < x.rank, "its axes do not fit its input")
    axes = sorted({axis % x.rank for axis in given})
    order = (*(axis for axis in range(x.rank) if axis not in axes), *axes)
    y = layer_norm(b, b.transpose(x, order), x.rank - len(axes), 1e-18)
    return b.transpose(y, inverse_order(order))


@lowers("LpNormalization", floats_only=True)
def _lp_normalization(b: Builder, call: Call) -> Tensor:
    x = call[0]
    require(call.attribute("p") in (1, 2), "its `p` is neither 1 nor 2")
    length = norm(b, x, [call.axis(x.rank)], call.attribute("p"))
    return divide(b, x, b.select(b.elementwise("Equal", length, 0), 1, length))
