"""com.microsoft's operators on blobs of bytes, in which each block of weights has its own scale."""

from __future__ import annotations

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.microsoft.common import (
    microsoft,
    refusing,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

# By `packed_type`, which numbers them as ggml does.
_ROW_FORMATS = {
    0: "float",
    1: "float16",
    2: "gguf:q4_0",
    6: "gguf:q5_0",
    8: "gguf:q8_0",
    13: "gguf:q5_k",
    14: "gguf:q6_k",
    20: "gguf:iq4_nl",
    23: "gguf:iq4_xs",
    30: "bfloat16",
    42: "gguf:q2_0",
}
# By `blk_quant_type`: the weights in a block, and whether it has a zero point.
_Q4_BLOCKS = {0: (32, False), 1: (32, True), 2: (64, False)}
_SCALE_BYTES = 4


def _refuse_row_format(node: Node) -> str | None:
    kind = node.attributes["packed_type"]
    if kind in _ROW_FORMATS:
        return None
    return f"packed_type {kind} is not supported: quantize the table to Q4_0, IQ4_NL or Q8_0"


@lowers(*microsoft("GatherPacked"), refuse=_refuse_row_format)
def _gather_packed(builder: Builder, node: Node) -> None:
    name, width = _ROW_FORMATS[node.attributes["packed_type"]], node.attributes["K"]
    gather = kernels.GatherPacked(required(node, 0), required(node, 1), format=name, K=width)
    builder.op(gather, into=result(node))


def _refuse_variable_blob(node: Node) -> str | None:
    if required(node, 1).is_constant and required(node, 2).is_constant:
        return refusing()(node)
    return "B and B_shape must be constants: make them initializers that are not inputs"


@lowers(*microsoft("MatMulFpQ4"), refuse=_refuse_variable_blob)
def _matmul_q4(builder: Builder, node: Node) -> None:
    """The blob is taken apart into the operands of MatMulNBits."""
    kind = attributes_of(node)["blk_quant_type"]
    if kind not in _Q4_BLOCKS:
        raise InvalidModel(f"blk_quant_type is 0, 1 or 2, not {kind}", node=node.name)
    block_size, has_zero = _Q4_BLOCKS[kind]
    blob, shape = (np.asarray(required(node, index).constant) for index in (1, 2))
    if shape.dtype != np.int64 or shape.shape != (2,) or shape.min() <= 0:
        raise InvalidModel("B_shape must be two positive sizes", node=node.name)
    depth, columns = shape.tolist()
    header = _SCALE_BYTES + has_zero
    count, block_bytes = columns * -(-depth // block_size), header + block_size // 2
    if blob.dtype != np.uint8 or blob.size != count * block_bytes:
        cause = f"B must be {count * block_bytes} bytes, not {blob.size} of {blob.dtype}"
        raise InvalidModel(cause, node=node.name)

    blocks = blob.reshape(count, block_bytes)
    scales = np.ascontiguousarray(blocks[:, :_SCALE_BYTES]).view("<f4")
    zeros = constant(blocks[:, _SCALE_BYTES], DataType.FLOAT) if has_zero else None
    # Each 16 bytes hold 16 weights in their low halves, and the next 16 in their high halves.
    runs = blocks[:, header:].reshape(-1, 16)
    codes = np.concatenate([runs & 15, runs >> 4], axis=1)
    product = kernels.LowBitMatMul(
        required(node, 0),
        constant(codes[:, ::2] | codes[:, 1::2] << 4, DataType.UINT8),
        scales=constant(scales, DataType.FLOAT),
        zeros=zeros,
        K=depth,
        N=columns,
        block_size=block_size,
    )
    builder.op(product, into=result(node))
