"""com.microsoft's fusions of standard operators."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    WINDOW,
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    product_shape,
    shape_of,
    size_of,
    tensor,
)


def _skip_norm_types(node: Node) -> Types:
    """The result, two statistics, and the sum that was normalized."""
    statistic = tensor(DataType.FLOAT)
    return [*like_input(node), statistic, statistic, *like_input(node)]


def _embedding_types(node: Node) -> Types:
    """The result, the length of each sequence, and the sum that was normalized."""
    ids, table = shape_of(node, 0), shape_of(node, 2)
    embedded = tensor(dtype_of(node, 2), (*ids, *table[1:]) if ids and table else None)
    return [embedded, tensor(DataType.INT32, ids and ids[:1]), embedded]


def _gated_types(node: Node) -> Types:
    """Half of the last axis gates the other half."""
    shape, width = shape_of(node, 0), size_of(node, 1, 0)
    half = width // 2 if isinstance(width, int) else None
    return [tensor(dtype_of(node, 0), shape and (*shape[:-1], half))]


def _matmul_types(node: Node) -> Types:
    a, b = (shape and (None,) * len(shape) for shape in (shape_of(node, 0), shape_of(node, 1)))
    return [tensor(dtype_of(node, 0), product_shape(a, b))]


def _gemm_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), (None, None))]


def _convolution_types(node: Node) -> Types:
    x, weights = shape_of(node, 0), shape_of(node, 1)
    shape = (x[0], weights[0], *[None] * (len(x) - 2)) if x and weights else None
    return [tensor(dtype_of(node, 0), shape)]


_EPSILON = {"epsilon": 1e-12}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_MATMUL = Schema("A B", _matmul_types, {**_PRODUCT, "transBatchA": 0, "transBatchB": 0})

SCHEMAS: Mapping[str, Schema] = {
    "BiasAdd": Schema("X bias skip", like_input),
    "BiasGelu": Schema("A B", like_input),
    "BiasSplitGelu": Schema("X bias", _gated_types),
    "EmbedLayerNormalization": Schema(
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? position_ids?",
        _embedding_types,
        # mask_index_type only says whether the second output is used.
        {**_EPSILON, "mask_index_type": Kind.INT},
    ),
    "FastGelu": Schema("X bias?", like_input),
    "FusedConv": Schema(
        "X W B? Z?",
        _convolution_types,
        {**WINDOW, "activation": "", "activation_params": Kind.FLOATS, "group": 1},
    ),
    "FusedGemm": Schema(
        "A B C?",
        _gemm_types,
        {
            **_PRODUCT,
            "activation": "",
            "activation_alpha": Kind.FLOAT,
            "activation_beta": Kind.FLOAT,
            "activation_gamma": Kind.FLOAT,
            "beta": 1.0,
        },
    ),
    "FusedMatMul": _MATMUL,
    "Gelu": Schema("X", like_input),
    "QuickGelu": Schema("X", like_input, {"alpha": 1.702}),
    "SkipLayerNormalization": Schema("input skip gamma beta? bias?", _skip_norm_types, _EPSILON),
    "SkipSimplifiedLayerNormalization": Schema(
        "input skip gamma bias?", _skip_norm_types, _EPSILON
    ),
    "TransposeMatMul": _MATMUL,
}
