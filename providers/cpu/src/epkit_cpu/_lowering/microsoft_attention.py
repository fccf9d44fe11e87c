"""com.microsoft's attention operators."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required, temporary
from epkit_cpu._contrib import (
    Types,
    dtype_of,
    for_outputs,
    given,
    like_input,
    microsoft,
    real_type_of,
    refusing,
    shape_of,
    tensor,
)
from epkit_cpu._quantized import Coded, integer_matmul
from epkit_cpu._registry import lowers

_UNSUPPORTED = ("do_rotary", "past_present_share_buffer")


def _options(node: Node) -> dict[str, Any]:
    return given(node, num_heads=int, unidirectional=int, scale=float, mask_filter_value=float)


def _types(node: Node, dtype: DataType | None, cache_rank: int) -> Types:
    """A row for each token of input 0; then a joint cache, or two caches and the scores."""
    tokens = (*(shape_of(node, 0) or ()), None, None)[:2]
    others = [tensor(dtype, (None,) * cache_rank)] * (1 if cache_rank == 5 else 3)
    return for_outputs(node, tensor(dtype, (*tokens, None)), *others)


def _infer_heads(node: Node) -> Types:
    return _types(node, dtype_of(node, 0), 4)


def _attend_projected(
    builder: Builder, node: Node, projected: Value, mask: Value | None, past: Value | None
) -> None:
    score_bias = node.input(5) if node.op_type == "Attention" else None
    options = _options(node) | given(node, qkv_hidden_sizes=tuple)
    attention = kernels.MultiHeadAttention(
        projected, key_mask=mask, score_bias=score_bias, past_key=past, projected=True, **options
    )
    builder.emit(attention, node.outputs[:2])


@lowers(
    *microsoft("Attention"),
    refuse=refusing(_UNSUPPORTED),
    infer=lambda node: _types(node, dtype_of(node, 0), 5),
)
def _attention(builder: Builder, node: Node) -> None:
    projected = builder.op(kernels.MatMul(required(node, 0), required(node, 1)))
    if bias := node.input(2):
        projected = builder.op(kernels.Add(projected, bias))
    _attend_projected(builder, node, projected, node.input(3), node.input(4))


@lowers(
    *microsoft("QAttention"),
    refuse=refusing(_UNSUPPORTED),
    infer=lambda node: _types(node, real_type_of(node, 2), 5),
)
def _quantized_attention(builder: Builder, node: Node) -> None:
    x = Coded(required(node, 0), required(node, 3), node.input(6))
    weights = Coded(required(node, 1), required(node, 4), node.input(7))
    projected = temporary(DataType.FLOAT)
    integer_matmul(builder, x, weights, Coded(projected), required(node, 2))
    _attend_projected(builder, node, projected, node.input(5), node.input(8))


@lowers(
    *microsoft("MultiHeadAttention"),
    refuse=refusing(inputs={8: "past_sequence_length", 9: "cache_indirection"}),
    infer=_infer_heads,
)
def _multi_head_attention(builder: Builder, node: Node) -> None:
    attention = kernels.MultiHeadAttention.from_inputs(node.inputs, **_options(node))
    builder.emit(attention, node.outputs)


def _refuse_group_query(node: Node) -> str | None:
    if node.output(3):
        return "output_qk is not supported"
    attributes = ("k_quant_type", "v_quant_type", "sliding_window_cache", "qk_output")
    return refusing(attributes, {14: "q_norm_weight", 15: "k_norm_weight"})(node)


@lowers(*microsoft("GroupQueryAttention"), refuse=_refuse_group_query, infer=_infer_heads)
def _group_query_attention(builder: Builder, node: Node) -> None:
    options = given(node, num_heads=int, kv_num_heads=int, scale=float, softcap=float, causal=int)
    options |= given(node, local_window_size=int, smooth_softmax=int)
    options |= given(node, do_rotary=int, rotary_interleaved=int)
    builder.emit(kernels.GroupQueryAttention.from_inputs(node.inputs, **options), node.outputs)


def _refuse_rotary(node: Node) -> str | None:
    if given(node, scale=float).get("scale", 1) != 1:
        return "a scale other than 1 is not supported"
    return refusing(["is_packed_batching"])(node)


@lowers(*microsoft("RotaryEmbedding"), refuse=_refuse_rotary, infer=like_input)
def _rotary_embedding(builder: Builder, node: Node) -> None:
    x, positions, cosines, sines = (required(node, index) for index in range(4))
    options = given(node, num_heads=int, rotary_embedding_dim=int, interleaved=int)
    rotation = kernels.RotaryEmbedding(x, cosines, sines, positions, from_start=True, **options)
    builder.emit(rotation, node.outputs)
