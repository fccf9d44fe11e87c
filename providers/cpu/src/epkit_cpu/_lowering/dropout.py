"""Dropout, which does nothing unless the model is training."""

from epkit.sdk import DataType, Node, Value
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._registry import lowers
from epkit_toolkit import operand, scalar


def _trains_by_attribute(node: Node) -> str | None:
    return None if node.attributes.get("is_test", 1) else "no training mode before opset 7"


@lowers("Dropout", refuse=_trains_by_attribute)
def _dropout(builder: Builder, node: Node) -> None:
    x, training = required(node, 0), operand(node, 2)
    if training and scalar(training) is not False:
        _drop(builder, node, x, training)
        return
    if mask := node.output(1):
        # Before opset 10 the mask had the type of the data.
        dtype = DataType.BOOL if node.version >= 10 else x.dtype or DataType.FLOAT
        shape = builder.op("Shape", x, dtype=DataType.INT64)
        builder.op("Expand", constant(1, dtype), shape, into=mask)
    builder.op("Identity", x, into=node.output())


def _drop(builder: Builder, node: Node, x: Value, training: Value) -> None:
    dtype = DataType.DOUBLE if x.dtype is DataType.DOUBLE else DataType.FLOAT
    wide, ratio = builder.cast(x, dtype), operand(node, 1)
    noise = builder.op("RandomUniformLike", wide, seed=node.attributes.get("seed"))
    dropped = temporary(dtype, x.shape)
    inputs = [wide, ratio and builder.cast(ratio, DataType.DOUBLE), training, noise]
    builder.emit("Dropout", inputs, [dropped, node.output(1)])
    builder.cast(dropped, x.dtype or dtype, into=node.output())
