"""com.microsoft's operators that gate and mix a language model's streams, or choose its experts."""

from __future__ import annotations

import math

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._lowering.microsoft.common import (
    as_scalar,
    given,
    microsoft,
    refusing,
    with_shape,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()
_LEAST_AGREEMENT = 1e-6

direct(
    *microsoft("BranchwiseRMSNorm", "HyperConnectionPreMix", "HyperConnectionPostMix"),
    refuse=_TYPED,
)


@lowers(*microsoft("ScaledSiLU"), refuse=_TYPED)
def _scaled_silu(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    scale = node.input(1) or constant(attributes_of(node)["alpha"], DataType.FLOAT)
    scale = builder.cast(as_scalar(builder, scale), x.dtype or DataType.FLOAT)
    scaled = builder.op(kernels.Mul(x, scale), shape=x.shape)
    activate(builder, scaled, "Swish", 1.0, into=result(node))


@lowers(*microsoft("EngramGate"), refuse=_TYPED)
def _engram_gate(builder: Builder, node: Node) -> None:
    def operand(index: int, name: str, rank: int) -> Value:
        return with_shape(builder, required(node, index), name, *[None] * rank)

    def normalized(x: Value, scale: Value, into: Value | None = None) -> Value:
        norm = kernels.BranchwiseRMSNorm(x, scale, **given(node, "epsilon"))
        return builder.op(norm, into=into)

    key = normalized(operand(0, "key", 4), required(node, 3))
    query = normalized(operand(1, "query", 4), required(node, 4))
    width = builder.op(kernels.Shape(key, start=-1), dtype=DataType.INT64)
    root_of_width = activate(builder, builder.cast(width, DataType.FLOAT), "Sqrt")
    last_axis = constant([-1], DataType.INT64)
    dot = builder.op(kernels.ReduceSum(builder.op(kernels.Mul(key, query)), last_axis))
    agreement = builder.op(kernels.Div(dot, root_of_width))

    size = activate(builder, builder.op(kernels.Abs(agreement)), "Clip", _LEAST_AGREEMENT, math.inf)
    sign = builder.op(kernels.Sign(agreement))
    signed_root = builder.op(kernels.Mul(sign, activate(builder, size, "Sqrt")))
    gate = activate(builder, signed_root, "Sigmoid")
    value = builder.op(kernels.Unsqueeze(operand(2, "value", 3), constant([2], DataType.INT64)))
    gated = builder.op(kernels.Mul(gate, value), into=result(node))
    if node.output(1):
        normalized(gated, required(node, 5), into=node.output(1))


@lowers(*microsoft("MoEGroupRouter"), refuse=_TYPED)
def _group_router(builder: Builder, node: Node) -> None:
    options = given(node, "top_k", "n_group", "topk_group", "group_topk", "router_sentinel")
    if (node.output(1) or node.output(2)) and options.get("n_group", 1) != 1:
        raise InvalidModel("selection_scores and router_weights know no groups", node=node.name)
    logits = builder.op(kernels.Flatten(required(node, 0), axis=-1), shape=(None, None))
    if projection := node.input(2):
        projection = with_shape(builder, projection, "projection_weight", None, None)
        logits = builder.op(kernels.MatMul(logits, projection, transB=True), shape=(None, None))
    weights = activate(builder, logits, "Sigmoid", into=node.output(2))
    bias = with_shape(builder, required(node, 1), "expert_bias", None)
    scores = builder.op(kernels.Add(weights, bias), into=node.output(1))
    if chosen := node.output(0):
        builder.op(kernels.RouteByGroups(weights, scores, **options), into=chosen)
