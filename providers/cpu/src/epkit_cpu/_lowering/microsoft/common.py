"""What the lowerings of com.microsoft's operators share. Core has checked their attributes."""

from __future__ import annotations

from collections.abc import Callable
from types import EllipsisType
from typing import Any

from epkit.sdk import DataType, Node, Shape, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder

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


def with_shape(
    builder: Builder, value: Value, label: str, *pattern: int | EllipsisType | None
) -> Value:
    """The value, after a step that checks its shape unless inference has shown it to fit.

    Args:
        pattern: The sizes. `None` stands for any size, and a first `...` for any number of axes.
    """
    sizes = tuple(size for size in pattern if size is not ...)
    any_leading = len(sizes) < len(pattern)
    if value.shape is not None:
        known = value.shape[-len(sizes) :] if any_leading else value.shape
        pairs = zip(sizes, known, strict=False)
        if len(known) == len(sizes) and all(wanted in (None, size) for wanted, size in pairs):
            return value
    wanted = [-1 if size is None else size for size in sizes]
    check = kernels.CheckShape(value, label=label, sizes=wanted, any_leading=any_leading)
    return builder.op(check, shape=value.shape if any_leading else sizes)


def as_scalar(builder: Builder, value: Value) -> Value:
    """For a tensor of one element. Any other fails."""
    return value if value.rank == 0 else builder.reshape(value, ())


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
