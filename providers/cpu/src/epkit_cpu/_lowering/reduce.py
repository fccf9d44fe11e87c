"""Reductions, running totals and orderings along axes."""

import numpy as np

from epkit.sdk import DataType, Node, Value
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.elementwise import activate, is_integer
from epkit_cpu._lowering.indexing import complex_elements
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import operand

direct("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
direct("ReduceL1", "ReduceSumSquare")
direct("CumSum", "CumProd", "LogCumSumExp")
direct("ArgMax", "ArgMin", "TopK")
direct("Unique", refuse=complex_elements)


@lowers("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def _composite(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    if x.dtype and is_integer(x):
        result = _composite_of_reals(builder, node, builder.cast(x, DataType.DOUBLE), None)
        builder.cast(result, x.dtype, into=node.output())
    else:
        _composite_of_reals(builder, node, x, node.output())


def _composite_of_reals(builder: Builder, node: Node, x: Value, into: Value | None) -> Value:
    def reduce(kernel: str, value: Value, keepdims: int = node.attributes["keepdims"]) -> Value:
        noop = node.attributes.get("noop_with_empty_axes")
        axes = operand(node, 1)
        return builder.op(kernel, value, axes, keepdims=keepdims, noop_with_empty_axes=noop)

    if node.op == "ReduceL2":
        return activate(builder, reduce("ReduceSumSquare", x), "Sqrt", into=into)
    if node.op == "ReduceLogSum":
        return builder.op("Log", reduce("ReduceSum", x), into=into)
    # Shifting by the maximum prevents overflow. Kept finite, the shift also suits infinite inputs.
    largest = float(np.finfo(np.float64 if x.dtype is DataType.DOUBLE else np.float32).max)
    shift = activate(builder, reduce("ReduceMax", x, keepdims=1), "Clip", -largest, largest)
    total = reduce("ReduceSum", activate(builder, builder.op("Sub", x, shift), "Exp"))
    return builder.op("Add", builder.op("Log", total), reduce("ReduceMax", shift), into=into)


def _refuse_retired(node: Node) -> str | None:
    return "its form before opset 9 has no kernel" if node.version < 9 else None


@lowers("MeanVarianceNormalization", refuse=_refuse_retired)
def _standardize(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    listed = node.attributes["axes"]
    # The default axes are for images. Those that a lower rank lacks are left out.
    present = [axis for axis in listed if x.rank is None or axis < x.rank]
    axes = constant(present or listed, DataType.INT64)
    epsilon = constant(node.attributes.get("epsilon", 1e-9), x.dtype or DataType.FLOAT)
    centered = builder.op("Sub", x, builder.op("ReduceMean", x, axes))
    variance = builder.op("ReduceMean", builder.op("Mul", centered, centered), axes)
    spread = builder.op("Add", activate(builder, variance, "Sqrt"), epsilon)
    builder.op("Div", centered, spread, into=node.output())
