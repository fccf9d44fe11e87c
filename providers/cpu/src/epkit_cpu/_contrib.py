"""What the lowerings of com.microsoft's operators share. Core has checked their attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from epkit.sdk import DataType, Node, Shape, Value

WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def microsoft(*op_types: str) -> list[str]:
    return [f"com.microsoft.{op_type}" for op_type in op_types]


def given(node: Node, *names: str) -> dict[str, Any]:
    """Those of the attributes that the node has."""
    return {name: node.attributes[name] for name in names if name in node.attributes}


def dtype_of(node: Node, index: int) -> DataType | None:
    value = node.input(index)
    return value.dtype if value else None


def unknown_sizes(*values: Value | None) -> Shape | None:
    """The shape of a broadcast, as far as the ranks tell."""
    ranks = [value.rank if value else None for value in values]
    return None if None in ranks else (None,) * max(rank or 0 for rank in ranks)


def refusing(inputs: dict[int, str] | None = None) -> Callable[[Node], str | None]:
    """Refuse nodes that have one of these inputs, or an input of unknown type."""

    def refuse(node: Node) -> str | None:
        for index, name in (inputs or {}).items():
            if node.input(index):
                return f"{name} is not supported"
        if any(value.dtype is None for value in node.reads()):
            return "the element types are not known"
        return None

    return refuse
