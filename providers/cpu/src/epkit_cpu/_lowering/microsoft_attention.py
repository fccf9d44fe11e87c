"""com.microsoft's attention operators."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required, temporary
from epkit_cpu._contrib import (
    given,
    microsoft,
    refusing,
)
from epkit_cpu._quantized import Coded, integer_matmul
from epkit_cpu._registry import lowers


def _options(node: Node) -> dict[str, Any]:
    return given(node, "num_heads", "unidirectional", "scale", "mask_filter_value")


def _attend_projected(
    builder: Builder, node: Node, projected: Value, mask: Value | None, past: Value | None
) -> None:
    score_bias = node.input(5) if node.op_type == "Attention" else None
    options = _options(node) | given(node, "qkv_hidden_sizes")
    attention = kernels.MultiHeadAttention(
        projected, key_mask=mask, score_bias=score_bias, past_key=past, projected=True, **options
    )
    builder.emit(attention, node.outputs[:2])


@lowers(*microsoft("Attention"), refuse=refusing())
def _attention(builder: Builder, node: Node) -> None:
    projected = builder.op(kernels.MatMul(required(node, 0), required(node, 1)))
    if bias := node.input(2):
        projected = builder.op(kernels.Add(projected, bias))
    _attend_projected(builder, node, projected, node.input(3), node.input(4))


@lowers(*microsoft("QAttention"), refuse=refusing())
def _quantized_attention(builder: Builder, node: Node) -> None:
    x = Coded(required(node, 0), required(node, 3), node.input(6))
    weights = Coded(required(node, 1), required(node, 4), node.input(7))
    projected = temporary(DataType.FLOAT)
    integer_matmul(builder, x, weights, Coded(projected), required(node, 2))
    _attend_projected(builder, node, projected, node.input(5), node.input(8))


@lowers(
    *microsoft("MultiHeadAttention"),
    refuse=refusing({8: "past_sequence_length", 9: "cache_indirection"}),
)
def _multi_head_attention(builder: Builder, node: Node) -> None:
    attention = kernels.MultiHeadAttention.from_inputs(node.inputs, **_options(node))
    builder.emit(attention, node.outputs)


def _refuse_group_query(node: Node) -> str | None:
    if node.output(3):
        return "output_qk is not supported"
    return refusing({14: "q_norm_weight", 15: "k_norm_weight"})(node)


@lowers(*microsoft("GroupQueryAttention"), refuse=_refuse_group_query, features=("causal",))
def _group_query_attention(builder: Builder, node: Node) -> None:
    options = given(node, "num_heads", "kv_num_heads", "scale", "softcap", "causal")
    options |= given(node, "local_window_size", "smooth_softmax", "do_rotary", "rotary_interleaved")
    builder.emit(kernels.GroupQueryAttention.from_inputs(node.inputs, **options), node.outputs)


@lowers(*microsoft("RotaryEmbedding"), refuse=refusing())
def _rotary_embedding(builder: Builder, node: Node) -> None:
    x, positions, cosines, sines = (required(node, index) for index in range(4))
    options = given(node, "num_heads", "rotary_embedding_dim", "interleaved")
    rotation = kernels.RotaryEmbedding(x, cosines, sines, positions, from_start=True, **options)
    builder.emit(rotation, node.outputs)
