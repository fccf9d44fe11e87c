"""com.microsoft's operators that move elements. Most were forerunners of standard ones."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.indexing import complex_elements
from epkit_cpu._lowering.microsoft.common import (
    as_scalar,
    dtype_of,
    given,
    microsoft,
    refusing,
    with_shape,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import direct, lowers

_TYPED = refusing()

direct(*microsoft("GatherND", "Trilu", "UnfoldTensor"))


@lowers(*microsoft("SampleOp"))
def _echo(builder: Builder, node: Node) -> None:
    builder.op(kernels.Identity(required(node, 0)), into=result(node))


@lowers(*microsoft("ExpandDims"))
def _expand_dims(builder: Builder, node: Node) -> None:
    axes = builder.reshape(required(node, 1), (1,))
    builder.op(kernels.Unsqueeze(required(node, 0), axes), into=result(node))


@lowers(*microsoft("Pad"))
def _pad(builder: Builder, node: Node) -> None:
    pads = required(node, 1)
    if pads.rank != 1:  # They may be a matrix of one row.
        pads = builder.reshape(pads, (-1,))
    pad = kernels.Pad(required(node, 0), pads, node.input(2), **given(node, "mode"))
    builder.op(pad, into=result(node))


@lowers(*microsoft("Range"), refuse=_TYPED)
def _range(builder: Builder, node: Node) -> None:
    delta = node.input(2) or constant(1, dtype_of(node, 0) or DataType.INT64)
    numbers = (as_scalar(builder, each) for each in (required(node, 0), required(node, 1), delta))
    builder.op(kernels.Range(*numbers), into=result(node))


@lowers(*microsoft("Unique"), refuse=complex_elements)
def _unique(builder: Builder, node: Node) -> None:
    x = with_shape(builder, required(node, 0), "x", None)
    outputs = [result(node), None, node.output(1), node.output(2)]
    builder.emit(kernels.Unique(x, sorted=False), outputs)
