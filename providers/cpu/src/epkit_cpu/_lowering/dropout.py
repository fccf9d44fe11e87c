"""Dropout, which does nothing unless the model is training."""

from epkit.sdk import DataType, Node
from epkit.sdk.toolkit import operand, scalar
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import lowers


def _trains(node: Node) -> str | None:
    training = operand(node, 2)
    infers = node.attributes.get("is_test", 1) and (not training or scalar(training) is False)
    return None if infers else "no training mode"


@lowers("Dropout", refuse=_trains)
def _dropout(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    if mask := node.output(1):
        # Before opset 10 the mask had the type of the data.
        dtype = DataType.BOOL if node.version >= 10 else x.dtype or DataType.FLOAT
        shape = builder.op("Shape", x, dtype=DataType.INT64)
        builder.op("Expand", constant(1, dtype), shape, into=mask)
    builder.op("Identity", x, into=node.output())
