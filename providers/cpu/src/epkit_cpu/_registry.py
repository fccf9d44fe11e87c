"""The table of operators: how each is lowered, and when it is refused."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from epkit.sdk import DataType, Node, Value, ValueType
from epkit.sdk.toolkit import OperatorTable, operands
from epkit_cpu import _native
from epkit_cpu._builder import Builder, constant, temporary
from epkit_cpu._python_steps import Maker, PythonStep, makers

Lower: TypeAlias = Callable[[Builder, Node], None]
Refuse: TypeAlias = Callable[[Node], str | None]
Infer: TypeAlias = Callable[[Node], Sequence[ValueType | None]]

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)


class _Operator(NamedTuple):
    lower: Lower
    widen: bool
    refuse: Refuse | None
    infer: Infer | None


_table = OperatorTable[_Operator]("epkit_cpu._lowering", newest={"": 29, "ai.onnx.ml": 5})


def lowers(
    *ops: str, widen: bool = False, refuse: Refuse | None = None, infer: Infer | None = None
) -> Callable[[Lower], Lower]:
    """Register a function that lowers `ops`, which are named as by `Node.op`.

    Args:
        widen: The kernels have no 16-bit floats, so convert those to float32 and back.
        refuse: Gives the reason why a valid node is beyond the kernels, or `None` to claim it.
        infer: Gives the output types of an operator that onnx does not define.
    """

    def register(lower: Lower) -> Lower:
        _table.add(ops, _Operator(lower, widen, refuse, infer))
        return lower

    return register


def direct(
    *ops: str, widen: bool = False, refuse: Refuse | None = None, infer: Infer | None = None
) -> None:
    """Register operators that are one call of the kernel with the same name."""
    lowers(*ops, widen=widen, refuse=refuse, infer=infer)(lower_directly)


def in_python(op: str, *, infer: Infer | None = None) -> Callable[[Maker], Maker]:
    """Register what makes the Python function that computes a node of `op`."""

    def lower_to_python(builder: Builder, node: Node) -> None:
        builder.emit("Python", node.inputs, node.outputs, function=PythonStep.of(node))

    def register(make: Maker) -> Maker:
        lowers(op, infer=infer)(lower_to_python)
        makers[op] = make
        return make

    return register


def lower_directly(builder: Builder, node: Node) -> None:
    """The kernel gets the newest opset's inputs, the node's attributes, and its `version`."""
    attributes = {**node.attributes, "version": node.version}
    builder.emit(node.op_type, operands(node), node.outputs, **attributes)


def refusal_of(node: Node) -> str | None:
    """Why the provider does not take `node`, or `None` if it does."""
    operator = _table.find(node)
    if isinstance(operator, str):
        return operator
    if any((value.rank or 0) > _native.MAX_RANK for value in (*node.reads(), *node.writes())):
        return f"tensors have at most {_native.MAX_RANK} axes"
    for body in node.bodies():
        for inner in body.nodes:
            if reason := refusal_of(inner):
                return f"in its body: {reason}"
    return operator.refuse(node) if operator.refuse else None


def infer_types(node: Node) -> Sequence[ValueType | None] | None:
    operator = _table.entries.get(node.op)
    return operator.infer(node) if operator and operator.infer else None


def lower(builder: Builder, node: Node) -> None:
    """Add the steps of a node that was claimed."""
    operator = _table.entries[node.op]
    if operator.widen and any(value.dtype in _HALVES for value in (*node.reads(), *node.writes())):
        _lower_widened(builder, node, operator.lower)
    else:
        operator.lower(builder, node)


def _lower_widened(builder: Builder, node: Node, lower_wide: Lower) -> None:
    def wide_input(value: Value | None) -> Value | None:
        if value is None or value.dtype not in _HALVES:
            return value
        if value.is_constant:
            return constant(value.constant, DataType.FLOAT)
        return builder.cast(value, DataType.FLOAT)

    def wide_output(value: Value | None) -> Value | None:
        if value is None or value.dtype not in _HALVES:
            return value
        return temporary(DataType.FLOAT, value.shape)

    inputs = tuple(map(wide_input, node.inputs))
    outputs = tuple(map(wide_output, node.outputs))
    lower_wide(builder, dataclasses.replace(node, inputs=inputs, outputs=outputs))
    for wide, narrow in zip(outputs, node.outputs, strict=True):
        if wide and narrow and narrow.dtype and wide is not narrow:
            builder.cast(wide, narrow.dtype, into=narrow)
