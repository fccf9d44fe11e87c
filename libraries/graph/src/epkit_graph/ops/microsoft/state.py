"""com.microsoft's convolutions and linear attentions that carry a state, and their gates."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    shape_of,
    tensor,
)


def _convolution_types(node: Node) -> Types:
    """The output, the state, and the captured updates."""
    dtype = dtype_of(node, 0)
    state = shape_of(node, 4 if node.op_type == "VarlenCausalConvWithState" else 3)
    shape = None if node.attributes.get("input_channels") else shape_of(node, 0)
    return [tensor(dtype, shape), tensor(dtype, state), tensor(dtype, (None,) * 3)]


def _linear_attention_types(node: Node) -> Types:
    dtype = dtype_of(node, 0)
    tokens = (*(shape_of(node, 0) or ()), None, None)[:2]
    return [tensor(dtype, (*tokens, None)), tensor(dtype_of(node, 3) or dtype, shape_of(node, 3))]


def _delta_net_types(node: Node) -> Types:
    """The output, the state, and the captured updates."""
    return [
        tensor(dtype_of(node, 0), shape_of(node, 2)),
        tensor(DataType.FLOAT, shape_of(node, 6) or (None,) * 4),
        tensor(DataType.FLOAT, (None, None)),
    ]


def _gate_types(node: Node) -> Types:
    return [*like_input(node), tensor(dtype_of(node, 0), shape_of(node, 3))]


_CONVOLUTION = {"activation": "none", "dilation": 1}
_RECURRENCE = {"chunk_size": 64, "scale": 0.0, "update_rule": "gated_delta"}

SCHEMAS: Mapping[str, Schema] = {
    "CausalConvWithState": Schema(
        "input weight bias? past_state?",
        _convolution_types,
        {**_CONVOLUTION, "channels_last": 0},
        features={
            "input_channel_offset": 0,
            "input_channels": 0,
            "ndim": 1,
            "state_channels_last": -1,
            "state_length": 0,
            "state_update_capacity": 0,
            "state_window": 0,
        },
    ),
    "GatedAdd": Schema("X Y gate gate_weight?", like_input),
    "GatedDeltaNet": Schema(
        "query key? value? cu_seqlens? decay? beta? initial_state? a_log? dt_bias? capture_count? "
        "state_update_active?",
        _delta_net_types,
        {
            **_RECURRENCE,
            "beta_activation": "none",
            "gate_activation": "none",
            "gate_lower_bound": -5.0,
            "qk_l2_norm": 0,
        },
        features={"state_update_capacity": 0},
    ),
    "GatedRMSNorm": Schema("X scale gate", like_input, {"activation": "silu", "epsilon": 1e-5}),
    "LinearAttention": Schema(
        "query key value past_state? decay? beta?",
        _linear_attention_types,
        {**_RECURRENCE, "kv_num_heads": Kind.INT, "q_num_heads": Kind.INT},
        required=("kv_num_heads", "q_num_heads"),
        features={"state_window": 0},
    ),
    "LinearAttentionGate": Schema("a dt_bias decay_scale b?", _gate_types),
    "VarlenCausalConvWithState": Schema(
        "input weight cumulative_sequence_length bias? initial_state capture_count? kernel_delta? "
        "previous_mask?",
        _convolution_types,
        # The last two matter only with kernel_delta.
        {**_CONVOLUTION, "delta_offset": 0, "group_size": 1},
        features={"state_update_capacity": 0},
    ),
}
