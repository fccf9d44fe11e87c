"""com.microsoft's operators on sequences of tokens."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._lowering.microsoft.common import (
    dtype_of,
    microsoft,
    refusing,
    with_shape,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import direct, lowers

_HASHABLE = (
    *(DataType.INT32, DataType.UINT32, DataType.INT64, DataType.UINT64),
    *(DataType.FLOAT, DataType.DOUBLE, DataType.STRING),
)
_ATTENTION_INPUTS = {8: "QW", 9: "MW", 10: "V", 11: "M"}


def _refuse_hash(node: Node) -> str | None:
    dtype = dtype_of(node, 0)
    if dtype is None or dtype in _HASHABLE:
        return refusing()(node)
    return f"{dtype} elements have no hash: cast them to a type of 32 or 64 bits"


def _refuse_attention_lstm(node: Node) -> str | None:
    for index, name in _ATTENTION_INPUTS.items():
        if node.input(index) is None:
            return f"it has no {name} to attend with: use ONNX's LSTM"
    return "it runs only in float32" if dtype_of(node, 0) is not DataType.FLOAT else None


direct(*microsoft("BifurcationDetector", "DynamicTimeWarping", "NGramRepeatBlock"))
direct(*microsoft("MurmurHash3"), refuse=_refuse_hash)
direct(*microsoft("AttnLSTM"), refuse=_refuse_attention_lstm)


@lowers(*microsoft("NGramHashMapping", "VarlenNGramHashMapping"))
def _hash_ngrams(builder: Builder, node: Node) -> None:
    inputs = node.inputs
    if node.op_type == "NGramHashMapping":
        inputs = (*inputs[:3], None, *inputs[3:])
    builder.emit(kernels.HashNGrams.from_node(node, inputs), [result(node), *node.outputs[1:]])


@lowers(*microsoft("WordConvEmbedding"))
def _embed_words(builder: Builder, node: Node) -> None:
    words, filters, bias, table = (required(node, index) for index in range(4))
    names = "embedding_size", "conv_window_size", "char_embedding_size"
    # An attribute only repeats a size of the filters. -1 states none.
    stated = (node.attributes.get(name, -1) for name in names)
    features, window, width = (None if size == -1 else size for size in stated)
    filters = with_shape(builder, filters, "W", features, 1, window, width)
    builder.op(kernels.WordConvEmbedding(words, filters, bias, table), into=result(node))
