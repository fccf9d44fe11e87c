"""Operators that move elements without looking at them."""

from epkit.sdk import DataType, Node
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import Refuse, direct, lowers


def _before(version: int) -> Refuse:
    reason = f"its form before opset {version} is not supported"
    return lambda node: reason if node.version < version else None


direct("Identity", "Shape", "Size", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
direct("Slice", "Expand")
direct("Concat", refuse=_before(4))
direct("Split", refuse=_before(2))
direct("Tile", refuse=_before(6))
direct("Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence")


@lowers("NonZero")
def _non_zero(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    if x.dtype is DataType.STRING:
        blank = builder.op("Equal", x, constant("", DataType.STRING), dtype=DataType.BOOL)
        x = builder.op("Not", blank)
    builder.op("NonZero", builder.cast(x, DataType.BOOL), into=node.output())
