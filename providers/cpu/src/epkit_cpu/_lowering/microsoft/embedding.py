"""com.microsoft's fusions of BERT's embedding layer."""

from __future__ import annotations

from collections.abc import Callable

from epkit.sdk import DataType, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.microsoft.common import as_scalar, microsoft, refusing, with_shape
from epkit_cpu._lowering.quantization import result
from epkit_cpu._quantized import Coded, dequantize
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

_IDS, _SEGMENT_IDS, _WORDS, _POSITIONS, _SEGMENTS, _GAMMA, _BETA, _MASK, _POSITION_IDS = range(9)
# How far after a quantized input its scale and its zero point come.
_TO_SCALE, _TO_ZERO_POINT = 6, 11


@lowers(*microsoft("EmbedLayerNormalization"), refuse=refusing())
def _embed_layer_norm(builder: Builder, node: Node) -> None:
    dtype = required(node, _GAMMA).dtype or DataType.FLOAT
    _embed(builder, node, lambda _, part: builder.cast(part, dtype), node.input(_POSITION_IDS))


@lowers(*microsoft("QEmbedLayerNormalization"), refuse=refusing())
def _quantized_embed_layer_norm(builder: Builder, node: Node) -> None:
    def decode(index: int, codes: Value) -> Value:
        scale = as_scalar(builder, required(node, index + _TO_SCALE))
        zero = as_scalar(builder, required(node, index + _TO_ZERO_POINT))
        return dequantize(builder, Coded(codes, scale, zero))

    _embed(builder, node, decode, position_ids=None)


def _embed(
    builder: Builder, node: Node, decode: Callable[[int, Value], Value], position_ids: Value | None
) -> None:
    """`decode` makes floats of a part of the input at an index, so that tables stay small."""

    def matrix(index: int, label: str) -> Value:
        return with_shape(builder, required(node, index), label, None, None)

    def look_up(index: int, indices: Value) -> Value:
        table = matrix(index, "a table of embeddings")
        return decode(index, builder.op(kernels.Gather(table, indices)))

    ids = matrix(_IDS, "input_ids")
    zero, one = constant([0], DataType.INT64), constant([1], DataType.INT64)
    if position_ids is None:
        length = builder.op(kernels.Shape(ids, start=1, end=2), dtype=DataType.INT64)
        # Gather, unlike Slice, fails on a sequence that is longer than the table.
        ends = constant(0, DataType.INT64), builder.reshape(length, ())
        position_ids = builder.op(kernels.Range(*ends, constant(1, DataType.INT64)))
    total = builder.op(kernels.Add(look_up(_WORDS, ids), look_up(_POSITIONS, position_ids)))
    if node.input(_SEGMENT_IDS):
        segment_ids = matrix(_SEGMENT_IDS, "segment_ids")
        total = builder.op(kernels.Add(total, look_up(_SEGMENTS, segment_ids)))
    total = builder.op(kernels.Identity(total), into=node.output(2))
    gamma, beta = (decode(index, required(node, index)) for index in (_GAMMA, _BETA))
    epsilon = attributes_of(node)["epsilon"]
    builder.op(kernels.LayerNormalization(total, gamma, beta, epsilon=epsilon), into=result(node))
    if lengths := node.output(1):
        if node.input(_MASK):
            mask = builder.cast(matrix(_MASK, "the mask"), DataType.INT32)
        else:
            mask = builder.op(kernels.Mul(ids, builder.cast(zero, DataType.INT32)))
        builder.op(kernels.ReduceSum(mask, one, keepdims=False), into=lengths)
