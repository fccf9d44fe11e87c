"""com.microsoft's quantized operators. Unlike in onnxruntime, most zero points are optional."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    RECURRENCE,
    WINDOW,
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    lstm_types,
    product_shape,
    real_type_of,
    shape_of,
    size_of,
    tensor,
    with_rank_of,
)


def _quantized_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 2) or DataType.UINT8, shape_of(node, 0))]


def _dequantized_types(node: Node) -> Types:
    return [tensor(real_type_of(node, 1), shape_of(node, 0))]


def _product_types(node: Node) -> Types:
    return [tensor(real_type_of(node, 2), product_shape(shape_of(node, 0), shape_of(node, 1)))]


def _gemm_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 8) or DataType.FLOAT, (None, None))]


def _low_bit_product_types(node: Node) -> Types:
    shape = product_shape(shape_of(node, 0), (None, max(node.attributes.get("N", 0), 0)))
    return [tensor(dtype_of(node, 0), shape)]


def _codebook_product_types(node: Node) -> Types:
    columns = node.attributes.get("N" if node.attributes.get("transB", 1) else "K", 0)
    return [tensor(dtype_of(node, 0), product_shape(shape_of(node, 0), (None, max(columns, 0))))]


def _embedding_types(node: Node) -> Types:
    """The result, and the length of each sequence."""
    batch, length, width = size_of(node, 0, 0), size_of(node, 0, 1), size_of(node, 2, 1)
    return [tensor(DataType.FLOAT, (batch, length, width)), tensor(DataType.INT32, (batch,))]


def _blob_product_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), product_shape(shape_of(node, 0), (None, None)))]


def _packed_rows_types(node: Node) -> Types:
    dtype = node.attributes.get("output_dtype", DataType.BFLOAT16)
    if dtype not in (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16):
        raise InvalidModel(f"output_dtype must be float, float16 or bfloat16, not {dtype}")
    indices, width = shape_of(node, 1), max(node.attributes.get("K", 0), 0)
    return [tensor(DataType(dtype), None if indices is None else (*indices, width))]


def _gather_types(node: Node) -> Types:
    data, indices = shape_of(node, 0), shape_of(node, 1)
    axis = node.attributes.get("gather_axis", 0)
    shape = None
    if data and indices is not None and -len(data) <= axis < len(data):
        axis %= len(data)
        sizes = (*data[:-1], None)  # The last axis may be packed.
        shape = (*sizes[:axis], *indices, *sizes[axis + 1 :])
    return [tensor(real_type_of(node, 2), shape)]


_UNARY = "X x_scale x_zero_point? y_scale y_zero_point?"
_BINARY = Schema(
    "A a_scale a_zero_point? B b_scale b_zero_point? c_scale c_zero_point?", with_rank_of(0, 3)
)

SCHEMAS: Mapping[str, Schema] = {
    "DequantizeLinear": Schema(
        "x x_scale x_zero_point?",
        _dequantized_types,
        {"axis": Kind.INT},
        features={"block_size": 0},
    ),
    "DynamicQuantizeLSTM": Schema(
        "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point? R_scale "
        "R_zero_point?",
        lstm_types,
        RECURRENCE,
    ),
    "DynamicQuantizeMatMul": Schema("A B b_scale b_zero_point? bias?", _product_types),
    "GatherBlockQuantized": Schema(
        "data indices scales zero_points?",
        _gather_types,
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "GatherPacked": Schema(
        "data indices",
        _packed_rows_types,
        {"K": Kind.INT, "output_dtype": int(DataType.BFLOAT16), "packed_type": Kind.INT},
        required=("K", "packed_type"),
    ),
    "MatMulBnb4": Schema(
        "A B absmax",
        _codebook_product_types,
        {
            **dict.fromkeys(("K", "N", "block_size", "quant_type"), Kind.INT),
            "transB": 1,
            "training_mode": 0,  # It changes no result.
        },
        required=("K", "N", "block_size", "quant_type"),
    ),
    "MatMulFpQ4": Schema("A B B_shape", _blob_product_types, {"blk_quant_type": 1}),
    "MatMulIntegerToFloat": Schema(
        "A B a_scale b_scale a_zero_point? b_zero_point? bias?", _product_types
    ),
    "MatMulNBits": Schema(
        "A B scales zero_points? g_idx? bias?",
        _low_bit_product_types,
        {"K": Kind.INT, "N": Kind.INT, "accuracy_level": 0, "bits": 4, "block_size": Kind.INT},
        required=("K", "N", "block_size"),
        features={"weight_prepacked": 0},
    ),
    "QEmbedLayerNormalization": Schema(
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? word_scale position_scale segment_scale? gamma_scale beta_scale word_zero_point "
        "position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
        _embedding_types,
        # onnxruntime's quantizer copies mask_index_type from EmbedLayerNormalization.
        {"epsilon": 1e-12, "mask_index_type": Kind.INT},
    ),
    "QGemm": Schema(
        "A a_scale a_zero_point? B b_scale b_zero_point? C? y_scale? y_zero_point?",
        _gemm_types,
        {"alpha": 1.0, "transA": 0, "transB": 0},
    ),
    "QLinearAdd": _BINARY,
    "QLinearAveragePool": Schema(
        _UNARY,
        with_rank_of(0),
        {**WINDOW, "ceil_mode": 0, "channels_last": 0, "count_include_pad": 0},
        required=("kernel_shape",),
    ),
    "QLinearConcat": Schema(
        "y_scale y_zero_point inputs...",
        with_rank_of(2, typed_like=1),
        {"axis": Kind.INT},
        required=("axis",),
    ),
    "QLinearConv": Schema(
        "x x_scale x_zero_point? w w_scale w_zero_point? y_scale y_zero_point? B?",
        with_rank_of(0, typed_like=7),
        {**WINDOW, "channels_last": 0, "group": 1},
    ),
    "QLinearGlobalAveragePool": Schema(_UNARY, with_rank_of(0), {"channels_last": 0}),
    "QLinearLeakyRelu": Schema(_UNARY, like_input, {"alpha": 0.01}),
    "QLinearMul": _BINARY,
    "QLinearSigmoid": Schema(_UNARY, like_input),
    "QLinearSoftmax": Schema(
        _UNARY, like_input, {"axis": -1, "opset": Kind.INT}, required=("opset",)
    ),
    "QLinearWhere": Schema(
        "condition X x_scale x_zero_point? Y y_scale y_zero_point? z_scale z_zero_point?",
        with_rank_of(0, 1, 4, typed_like=1),
    ),
    "QuantizeLinear": Schema(
        "x y_scale y_zero_point?", _quantized_types, {"axis": Kind.INT}, features={"block_size": 0}
    ),
}
