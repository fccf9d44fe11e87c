"""com.microsoft's attention operators."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._lowering.microsoft.common import dtype_of, given, microsoft, refusing
from epkit_cpu._quantized import Coded, integer_matmul
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of


def _options(node: Node) -> dict[str, Any]:
    return given(node, "num_heads", "unidirectional", "scale", "mask_filter_value")


def _grouping(node: Node) -> dict[str, Any]:
    return given(node, "num_heads", "kv_num_heads", "scale", "do_rotary", "rotary_interleaved")


def _attend_projected(
    builder: Builder, node: Node, projected: Value, mask: Value | None, past: Value | None
) -> None:
    score_bias = node.input(5) if node.op_type == "Attention" else None
    options = _options(node) | given(node, "qkv_hidden_sizes")
    attention = kernels.MultiHeadAttention(
        projected, key_mask=mask, score_bias=score_bias, past_key=past, projected=True, **options
    )
    if past and attributes_of(node)["past_present_share_buffer"]:
        attention.past_length = required(node, 6)
    builder.emit(attention, node.outputs[:2])


@lowers(*microsoft("Attention"), refuse=refusing(), features=("past_present_share_buffer",))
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


@lowers(*microsoft("MultiHeadAttention"), refuse=refusing())
def _multi_head_attention(builder: Builder, node: Node) -> None:
    attention = kernels.MultiHeadAttention.from_inputs(node.inputs, **_options(node))
    if attention.past_key and attention.beam_sources:
        required(node, 8)
    builder.emit(attention, node.outputs)


@lowers(*microsoft("DecoderMaskedMultiHeadAttention"), refuse=refusing())
def _decoder_attention(builder: Builder, node: Node) -> None:
    inputs = map(node.input, (0, 1, 2, 10, 3, 4, 5, 6))
    attention = kernels.MultiHeadAttention.from_inputs(inputs, **_options(node))
    if attention.past_key and attributes_of(node)["past_present_share_buffer"]:
        attention.past_length = required(node, 7)
        attention.beam_width, attention.beam_sources = node.input(8), node.input(9)
    elif attention.past_key and node.input(9):
        raise InvalidModel("cache_indirection needs past_present_share_buffer", node=node.name)
    builder.emit(attention, node.outputs)


def _refuse_group_query(node: Node) -> str | None:
    attributes = attributes_of(node)
    modes = {attributes["k_quant_type"], attributes["v_quant_type"]}
    if modes != {"NONE"} and not (
        modes <= {"PER_TENSOR", "PER_CHANNEL"}
        and dtype_of(node, 3) in (DataType.INT8, DataType.UINT8)
    ):
        return (
            "a quantized cache must hold integers, with scales per tensor or per channel:"
            " export the model with such a cache, or with one of floats"
        )
    return refusing()(node)


@lowers(
    *microsoft("GroupQueryAttention"),
    refuse=_refuse_group_query,
    features=("causal", "k_quant_type", "v_quant_type", "qk_output", "sliding_window_cache"),
)
def _group_query_attention(builder: Builder, node: Node) -> None:
    options = _grouping(node) | given(node, "softcap", "causal", "smooth_softmax")
    options |= given(node, "local_window_size", "sliding_window_cache")
    attention = kernels.GroupQueryAttention.from_inputs(node.inputs, **options)
    attributes = attributes_of(node)
    if attributes["k_quant_type"] != "NONE":
        attention.kv_cache_bit_width = attributes.get("kv_cache_bit_width", 0)
    if attention.query_norm_weight or attention.key_norm_weight:
        attention.query_norm_weight = required(node, 14)
        attention.key_norm_weight = required(node, 15)
        attention.q_norm_epsilon = attributes.get("q_norm_epsilon", attributes["qk_norm_epsilon"])
        attention.k_norm_epsilon = attributes.get("k_norm_epsilon", attributes["qk_norm_epsilon"])
    if node.output(3):
        attention.qk_output = attributes["qk_output"]
    builder.emit(attention, node.outputs)


@lowers(*microsoft("SparseAttention"), refuse=refusing())
def _sparse_attention(builder: Builder, node: Node) -> None:
    last_keys = builder.op(kernels.Sub(required(node, 8), constant(1, DataType.INT32)))
    inputs = *node.inputs[:5], last_keys, node.input(7), node.input(9), node.input(10)
    options = _grouping(node) | given(node, "sparse_block_size")
    attention = kernels.GroupQueryAttention.from_inputs(inputs, **options)
    attention.block_rows, attention.block_columns = node.input(5), node.input(6)
    builder.emit(attention, node.outputs)


@lowers(*microsoft("RotaryEmbedding"), refuse=refusing())
def _rotary_embedding(builder: Builder, node: Node) -> None:
    x, positions, cosines, sines = (required(node, index) for index in range(4))
    options = given(node, "num_heads", "rotary_embedding_dim", "interleaved")
    rotation = kernels.RotaryEmbedding(x, cosines, sines, positions, from_start=True, **options)
    builder.emit(rotation, node.outputs)


@lowers(*microsoft("MRotaryEmbedding"), refuse=refusing())
def _multimodal_rotary_embedding(builder: Builder, node: Node) -> None:
    options = given(node, "mrope_section", "mrope_layout", "scale")
    options |= given(node, "num_heads", "rotary_embedding_dim", "interleaved")
    builder.emit(kernels.MRotaryEmbedding.from_inputs(node.inputs, **options), node.outputs)
