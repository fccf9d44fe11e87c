"""Reductions, running totals and orderings along axes."""

import numpy as np

from epkit.sdk import DataType, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.elementwise import activate, is_integer
from epkit_cpu._lowering.indexing import complex_elements
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import operand

direct("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
direct("ReduceL1", "ReduceSumSquare")
direct("CumSum", "CumProd", "LogCumSumExp")
direct("ArgMax", "ArgMin", "Hardmax", "TopK")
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
    def reduce(kind: type[kernels.Reduction], value: Value, keep_axes: bool = False) -> Value:
        reduction = kind.from_node(node, (value, operand(node, 1)))
        reduction.keepdims |= keep_axes
        return builder.op(reduction)

    if node.op == "ReduceL2":
        return activate(builder, reduce(kernels.ReduceSumSquare, x), "Sqrt", into=into)
    if node.op == "ReduceLogSum":
        return builder.op(kernels.Log(reduce(kernels.ReduceSum, x)), into=into)
    # Shifting by the maximum prevents overflow. Kept finite, the shift also suits infinite inputs.
    largest = float(np.finfo(np.float64 if x.dtype is DataType.DOUBLE else np.float32).max)
    maximum = reduce(kernels.ReduceMax, x, keep_axes=True)
    shift = activate(builder, maximum, "Clip", -largest, largest)
    total = reduce(kernels.ReduceSum, activate(builder, builder.op(kernels.Sub(x, shift)), "Exp"))
    logarithm = builder.op(kernels.Log(total))
    return builder.op(kernels.Add(logarithm, reduce(kernels.ReduceMax, shift)), into=into)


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
    centered = builder.op(kernels.Sub(x, builder.op(kernels.ReduceMean(x, axes))))
    variance = builder.op(kernels.ReduceMean(builder.op(kernels.Mul(centered, centered)), axes))
    spread = builder.op(kernels.Add(activate(builder, variance, "Sqrt"), epsilon))
    builder.op(kernels.Div(centered, spread), into=node.output())
