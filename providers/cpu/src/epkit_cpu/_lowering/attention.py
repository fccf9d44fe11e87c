"""The standard attention operators. Core expands those that have no kernel, and all in double."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu._builder import Builder
from epkit_cpu._registry import direct, lowers

_MASK = 3
_IN_ORDER = (0, 1, 2, 3)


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
    inputs = list(node.inputs)
    if (mask := node.input(_MASK)) and mask.dtype is not DataType.BOOL:
        inputs[_MASK] = builder.cast(mask, DataType.FLOAT)
    builder.emit("Attention", inputs, node.outputs, **node.attributes)


@lowers("epkit.fused.Attention", refuse=_refuse_double)
def _fused_attention(builder: Builder, node: Node) -> None:
    builder.op(
        "Attend",
        *node.inputs,
        into=node.output(),
        scale=node.attributes["scale"],
        zero_nans=bool(node.attributes["zero_nans"]),
        query_perm=_IN_ORDER,
        key_perm=(0, 1, 3, 2),
        value_perm=_IN_ORDER,
        output_perm=_IN_ORDER,
    )


direct("RotaryEmbedding", "LinearAttention", refuse=_refuse_double)
