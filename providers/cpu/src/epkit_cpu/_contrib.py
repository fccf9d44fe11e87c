"""What the lowerings of com.microsoft's operators share. No schema has checked their nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from epkit.sdk import DataType, InvalidModel, Node, Shape, TensorType, Value, ValueType
from epkit_cpu._builder import attribute

Types: TypeAlias = Sequence[ValueType | None]

WINDOW_ATTRIBUTES: dict[str, type[Any]] = {
    "auto_pad": str,
    "dilations": tuple,
    "kernel_shape": tuple,
    "pads": tuple,
    "strides": tuple,
}


def microsoft(*op_types: str) -> list[str]:
    return [f"com.microsoft.{op_type}" for op_type in op_types]


def given(node: Node, **kinds: type[Any]) -> dict[str, Any]:
    """Those of the attributes that the node has, checked. A `tuple` holds integers."""
    found = {name: attribute(node, name, kinds[name]) for name in kinds if name in node.attributes}
    for name, value in found.items():
        if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
            raise InvalidModel(f"the attribute {name!r} is not a list of integers", node=node.name)
    return found


def dtype_of(node: Node, index: int) -> DataType | None:
    value = node.input(index)
    return value.dtype if value else None


def real_type_of(node: Node, index: int) -> DataType | None:
    """The type of a scale or a bias that decides the type of the result."""
    dtype = dtype_of(node, index)
    if dtype not in (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16, None):
        cause = f"input {index} of {node.op} must be float, float16 or bfloat16, not {dtype}"
        raise InvalidModel(cause, node=node.name)
    return dtype


def shape_of(node: Node, index: int) -> Shape | None:
    value = node.input(index)
    return value.shape if value else None


def tensor(dtype: DataType | None, shape: Shape | None = None) -> TensorType | None:
    return None if dtype is None else TensorType(dtype, shape)


def for_outputs(node: Node, *types: ValueType | None) -> Types:
    """From the types of all the outputs that the operator can have, those of the node's."""
    if len(node.outputs) > len(types):
        cause = f"{node.op} has at most {len(types)} outputs, not {len(node.outputs)}"
        raise InvalidModel(cause, node=node.name)
    return types[: len(node.outputs)]


def like_input(node: Node) -> Types:
    return for_outputs(node, tensor(dtype_of(node, 0), shape_of(node, 0)))


def unknown_sizes(*values: Value | None) -> Shape | None:
    """The shape of a broadcast, as far as the ranks tell."""
    ranks = [value.rank if value else None for value in values]
    return None if None in ranks else (None,) * max(rank or 0 for rank in ranks)


def product_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of a matrix product, where one operand is a plain matrix."""
    if not a or not b:
        return None
    if len(b) == 2:
        return (*a[:-1], b[1])
    return (None,) * max(len(a), len(b)) if min(len(a), len(b)) >= 2 else None


def refusing(
    attributes: Sequence[str] = (), inputs: dict[int, str] | None = None
) -> Callable[[Node], str | None]:
    """Refuse nodes that set one of these attributes, or have one of these inputs."""

    def refuse(node: Node) -> str | None:
        used = [name for index, name in (inputs or {}).items() if node.input(index)]
        for name in attributes:
            value = node.attributes.get(name, 0)
            if not isinstance(value, int | str) or value not in (0, "NONE"):
                used.append(name)
        if used:
            return f"{used[0]} is not supported"
        if any(value.dtype is None for value in node.reads()):
            return "the element types are not known"
        return None

    return refuse
