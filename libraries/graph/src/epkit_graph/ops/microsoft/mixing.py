"""com.microsoft's operators that gate and mix a language model's streams, or choose its experts."""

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


def _reduced_streams_types(node: Node) -> Types:
    shape = shape_of(node, 0)
    if not shape:
        return [tensor(dtype_of(node, 0))]
    is_flattened = node.attributes.get("num_branches", 0) != 0
    reduced = (*shape[:-1], None) if is_flattened else (*shape[:-2], shape[-1])
    return [tensor(dtype_of(node, 0), reduced)]


def _engram_types(node: Node) -> Types:
    """The gated value, and that value normalized."""
    return [tensor(dtype_of(node, 0), (None,) * 4)] * 2


def _router_types(node: Node) -> Types:
    """The chosen experts' logarithmic weights; or else all scores and all weights."""
    everything = tensor(DataType.FLOAT, (None, None))
    return [tensor(dtype_of(node, 0), (None, None)), everything, everything]


SCHEMAS: Mapping[str, Schema] = {
    "BranchwiseRMSNorm": Schema("X scale?", like_input, {"epsilon": 1e-5, "num_branches": 0}),
    "EngramGate": Schema(
        "key query value key_norm_scale query_norm_scale conv_norm_scale?",
        _engram_types,
        {"epsilon": 1e-5},
    ),
    "HyperConnectionPostMix": Schema(
        "streams block_output post_mix stream_mix?", like_input, {"num_branches": 0}
    ),
    "HyperConnectionPreMix": Schema(
        "streams pre_mix", _reduced_streams_types, {"num_branches": 0, "reduction_scale": 1.0}
    ),
    "MoEGroupRouter": Schema(
        "logits expert_bias projection_weight?",
        _router_types,
        {
            "group_topk": 2,
            "n_group": 1,
            "router_sentinel": -10000.0,
            "top_k": Kind.INT,
            "topk_group": 1,
        },
        required=("top_k",),
    ),
    "ScaledSiLU": Schema("X scale?", like_input, {"alpha": 1.0}),
}
