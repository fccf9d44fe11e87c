"""The standard attention operators. Core expands a refused one into its ONNX function body."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder
from epkit_cpu._registry import direct, lowers


def _refuse_double(node: Node) -> str | None:
    if any(value.dtype in (DataType.DOUBLE, None) for value in node.reads()):
        return "the kernel is for float, float16 and bfloat16"
    return None


def _refuse_attention(node: Node) -> str | None:
    if node.attributes["softcap"] < 0:
        return "the kernel takes no negative softcap"
    return _refuse_double(node)


@lowers("Attention", refuse=_refuse_attention)
def _attention(builder: Builder, node: Node) -> None:
    attention = kernels.Attention.from_node(node)
    if attention.mask and attention.mask.dtype is not DataType.BOOL:
        attention.mask = builder.cast(attention.mask, DataType.FLOAT)
    builder.emit(attention, node.outputs)


@lowers("epkit.fused.Attention", refuse=_refuse_double)
def _fused_attention(builder: Builder, node: Node) -> None:
    attend = kernels.Attend.from_node(node)
    attend.key_perm = (0, 1, 3, 2)  # The node's key is transposed.
    builder.op(attend, into=node.output())


direct("RotaryEmbedding", "LinearAttention", "CausalConvWithState", refuse=_refuse_double)
