"""com.microsoft's mixtures of experts."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ops.microsoft.schema import Kind, Schema, like_input

_MIXTURE = {
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "activation_type": "relu",
    "k": 1,
    "normalize_routing_weights": 0,
    "swiglu_fusion": 0,
    "swiglu_limit": Kind.FLOAT,
    "use_sparse_mixer": 0,
}

SCHEMAS: Mapping[str, Schema] = {
    "MoE": Schema(
        "input router_probs fc1_experts_weights fc1_experts_bias? fc2_experts_weights "
        "fc2_experts_bias? fc3_experts_weights? fc3_experts_bias?",
        like_input,
        _MIXTURE,
        features={"swiglu_limit_after_activation": 0},
    ),
    "QMoE": Schema(
        "input router_probs fc1_experts_weights fc1_scales? fc1_experts_bias? fc2_experts_weights "
        "fc2_scales? fc2_experts_bias? fc3_experts_weights? fc3_scales? fc3_experts_bias? "
        "fc1_zero_points? fc2_zero_points? fc3_zero_points? router_weights? fc1_global_scale? "
        "fc2_global_scale? fc1_act_scale? fc2_act_scale? fc1_act_block_scale? fc2_act_block_scale?",
        like_input,
        {
            **_MIXTURE,
            "accuracy_level": 0,
            "block_size": Kind.INT,
            "expert_weight_bits": 4,
            "fc1_expert_weight_bits": Kind.INT,
            "fc2_expert_weight_bits": Kind.INT,
            "fc3_expert_weight_bits": Kind.INT,
        },
        features={"quant_type": "int", "swiglu_limit_after_activation": 0, "weights_prepacked": -1},
    ),
}
