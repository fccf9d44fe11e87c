"""An operator's inputs as the newest opset has them."""

from __future__ import annotations

from typing import Any

import numpy as np

from epkit_graph.ir.graph import Node, Value
from epkit_graph.ir.types import DataType

_AXES = ("axes",)

# Per operator: the version at which attributes became inputs, and those inputs from the second on.
_MOVED: dict[str, tuple[int, tuple[str | None, ...]]] = {
    "Clip": (11, ("min", "max")),
    "DFT": (20, (None, "axis")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceL1": (18, _AXES),
    "ReduceL2": (18, _AXES),
    "ReduceLogSum": (18, _AXES),
    "ReduceLogSumExp": (18, _AXES),
    "ReduceMax": (18, _AXES),
    "ReduceMean": (18, _AXES),
    "ReduceMin": (18, _AXES),
    "ReduceProd": (18, _AXES),
    "ReduceSum": (13, _AXES),
    "ReduceSumSquare": (18, _AXES),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, _AXES),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, _AXES),
    "Upsample": (9, ("scales",)),
}

REDEFINED = {
    "Cast": 6,
    "Concat": 4,
    "GridSample": 20,
    "GroupNormalization": 21,
    "Hardmax": 13,
    "LogSoftmax": 13,
    "PRelu": 7,
    "Resize": 11,
    "RoiAlign": 16,
    "Softmax": 13,
    "Split": 2,
    "Tile": 6,
    "Upsample": 7,
}
"""Before these versions the operators meant something else, in a way that no attribute shows."""


def operands(node: Node) -> tuple[Value | None, ...]:
    """The node's inputs, with constants in place of attributes that later became inputs.

    So `operands(node)[1]` is the axes of a Squeeze in any opset. Inputs that the node lacks may be
    missing from the end.
    """
    if node.op == "Resize" and node.version < 11:
        return (node.input(0), None, node.input(1))
    since, names = _MOVED.get(node.op, (0, ()))
    if node.version >= since:
        return node.inputs
    moved = (
        _as_constant(node, name) if name and name in node.attributes else node.input(position)
        for position, name in enumerate(names, 1)
    )
    return (node.input(0), *moved)


def operand(node: Node, index: int) -> Value | None:
    """One of `operands(node)`, or `None` if the node has none there."""
    inputs = operands(node)
    return inputs[index] if index < len(inputs) else None


def moved_attributes(node: Node) -> tuple[str, ...]:
    """The attributes that `operands` gives as inputs."""
    since, names = _MOVED.get(node.op, (0, ()))
    return tuple(filter(None, names)) if node.version < since else ()


def scalar(value: Value | None) -> Any:
    """The Python number in a constant with exactly one element, else `None`."""
    if value is None or value.shape is None or any(size != 1 for size in value.shape):
        return None
    contents = value.constant
    return None if contents is None else contents.item()


def _as_constant(node: Node, name: str) -> Value:
    data = node.input(0)
    if name in ("min", "max", "value"):
        dtype = (data and data.dtype) or DataType.FLOAT
    else:
        dtype = DataType.FLOAT if name in ("ratio", "scales") else DataType.INT64
    # Clip's default bounds are float32's, which a narrower type rounds to infinity.
    with np.errstate(over="ignore"):
        contents = np.array(node.attributes[name]).astype(dtype.numpy)
    return Value.of(f"{node.name}/{name}", contents.reshape(1) if name == "k" else contents)
