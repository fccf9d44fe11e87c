"""com.microsoft's convolutions and linear attentions that carry a state, and their gates."""

from __future__ import annotations

import functools

from epkit.sdk import Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._lowering.microsoft.common import given, microsoft, refusing
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()
# By operator, the inputs that serve only a speculative decoder.
_SPECULATIVE_INPUTS = {"GatedDeltaNet": (9,), "VarlenCausalConvWithState": (5, 6, 7)}
_SPECULATIVE_ATTRIBUTES = ("state_update_capacity", "state_window")


def _refuse_speculation(node: Node) -> str | None:
    inputs = map(node.input, _SPECULATIVE_INPUTS.get(node.op_type, ()))
    if any(inputs) or node.output(2) or any(given(node, *_SPECULATIVE_ATTRIBUTES).values()):
        return (
            "only the last state is kept: export the model without state_window,"
            " state_update_capacity and kernel_delta"
        )
    return _TYPED(node)


_lowers_with_state = functools.partial(
    lowers, refuse=_refuse_speculation, features=_SPECULATIVE_ATTRIBUTES
)


@_lowers_with_state(*microsoft("CausalConvWithState"))
def _causal_convolution(builder: Builder, node: Node) -> None:
    options = given(node, "activation", "dilation", "channels_last")
    builder.emit(kernels.CausalConvWithState.from_inputs(node.inputs, **options), node.outputs[:2])


@_lowers_with_state(*microsoft("VarlenCausalConvWithState"))
def _packed_causal_convolution(builder: Builder, node: Node) -> None:
    x, weights, offsets = (required(node, index) for index in range(3))
    options = given(node, "activation", "dilation")
    kernel = kernels.CausalConvWithState(
        x, weights, node.input(3), node.input(4), offsets, **options
    )
    builder.emit(kernel, node.outputs[:2])


@_lowers_with_state(*microsoft("LinearAttention"))
def _linear_attention(builder: Builder, node: Node) -> None:
    options = given(node, "q_num_heads", "scale", "update_rule")
    attention = kernels.LinearAttention.from_inputs(node.inputs, **options)
    attention.v_num_heads = node.attributes["kv_num_heads"]
    # Unlike ONNX's operator, this one may be given gates that its rule does not use.
    rule = attributes_of(node)["update_rule"]
    if "gated" not in rule:
        attention.decay = None
    if "delta" not in rule:
        attention.beta = None
    builder.emit(attention, node.outputs)


@_lowers_with_state(*microsoft("GatedDeltaNet"))
def _gated_delta_net(builder: Builder, node: Node) -> None:
    options = given(node, "scale", "update_rule", "qk_l2_norm")
    options |= given(node, "gate_activation", "gate_lower_bound", "beta_activation")
    builder.emit(kernels.GatedDeltaNet.from_inputs(node.inputs[:9], **options), node.outputs[:2])


@lowers(*microsoft("LinearAttentionGate"), refuse=_TYPED)
def _linear_attention_gate(builder: Builder, node: Node) -> None:
    shifted = builder.op(kernels.Add(required(node, 0), required(node, 1)))
    rates = builder.op(kernels.Softplus(shifted))
    builder.op(kernels.Mul(rates, required(node, 2)), into=result(node))
    if beta := node.output(1):
        activate(builder, required(node, 3), "Sigmoid", into=beta)


@lowers(*microsoft("GatedRMSNorm"), refuse=_TYPED)
def _gated_rms_norm(builder: Builder, node: Node) -> None:
    options = given(node, "activation", "epsilon")
    builder.op(kernels.GatedRMSNorm.from_inputs(node.inputs, **options), into=result(node))


def _refuse_gated_add(node: Node) -> str | None:
    if node.input(3):
        return "gate_weight is not supported: compute the gate with MatMul and Sigmoid"
    return _TYPED(node)


@lowers(*microsoft("GatedAdd"), refuse=_refuse_gated_add)
def _gated_add(builder: Builder, node: Node) -> None:
    gated = builder.op(kernels.Mul(required(node, 1), required(node, 2)))
    builder.op(kernels.Add(required(node, 0), gated), into=result(node))
