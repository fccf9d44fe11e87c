"""Real models agree with onnxruntime after its tools have rewritten them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

import epkit
from benchmarks.agreement import FLOAT16_TOLERANCE, TOLERANCE, expected_of_quantized, relative_error
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from benchmarks.rewrites import REWRITES
from benchmarks.runtimes import onnxruntime_session

STATIC = ("qdq", "qoperator")
QUANTIZED_ACTIVATIONS = ("dynamic", *STATIC)
# What shows that a tool has done its work on MiniLM.
MARKS = {
    "extended": "FusedMatMul",
    "transformer": "Attention",
    "transformer-float16": "EmbedLayerNormalization",
    "dynamic": "MatMulInteger",
    "qdq": "QuantizeLinear",
    "qoperator": "QLinearMatMul",
    "4-bit": "MatMulNBits",
}
NO_ORACLE = {
    **{
        ("forest", rewrite): "the quantizers refuse a model with only ai.onnx.ml operators"
        for rewrite in QUANTIZED_ACTIVATIONS
    },
    ("piper", "qoperator"): "the quantizer fails on it",
    ("piper", "qdq"): "it quantizes random numbers, which are not onnxruntime's",
    ("piper", "float16"): "onnxruntime's rounding moves the waveform by 1%: see the test below",
}
CASES = [
    (name, rewrite)
    for name, model in MODELS.items()
    if model.timed and model.is_float32 and model.rewritten
    for rewrite in REWRITES
    if model.architecture or not rewrite.startswith("transformer")
]


def in_declared_types(feeds, graph):
    declared = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    return {
        name: array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared[name]))
        for name, array in feeds.items()
    }


@pytest.mark.parametrize(("name", "rewrite"), CASES)
def test_rewritten(name, rewrite, tmp_path):
    if reason := NO_ORACLE.get((name, rewrite)):
        pytest.skip(reason)
    model, path = MODELS[name], tmp_path / "rewritten.onnx"
    REWRITES[rewrite](model, path)
    graph = onnx.load(path).graph
    operators = {node.op_type for node in graph.node}
    if name == "minilm" and rewrite in MARKS:
        assert MARKS[rewrite] in operators

    # A static model shows nearly every activation, which at full length takes too much memory.
    # A quantized LSTM rounds its state out of sight, and over many steps a tie is sure to come.
    longest = () if rewrite in STATIC or "DynamicQuantizeLSTM" in operators else model.longest
    with epkit.InferenceSession(path, providers=["cpu"], strict=True) as session:
        cases = [(model.feeds(2), 0), *((make(), model.oracle_error) for make in longest)]
        for given, oracle_error in cases:
            feeds = in_declared_types(given, graph)
            if rewrite in QUANTIZED_ACTIVATIONS:
                expected = expected_of_quantized(path, feeds)
            else:
                expected = onnxruntime_session(path).run(None, feeds)
            tolerance = FLOAT16_TOLERANCE if rewrite.endswith("float16") else TOLERANCE
            assert relative_error(session.run(None, feeds), expected) <= tolerance + oracle_error
    path.unlink()  # pytest would keep gigabytes of them.


def in_float32(model):
    """The same weights and nodes, with float32 wherever `model` has float16."""
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == half:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == half:
            attribute.i = single
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == half:
            value.type.tensor_type.elem_type = single
    return model


def test_piper_in_float16_agrees_with_the_same_weights_in_float32(tmp_path):
    # Not at full length: durations are rounded up, and among 512 of them one is sure to tip.
    path, wide_path = tmp_path / "float16.onnx", tmp_path / "float32.onnx"
    REWRITES["float16"](MODELS["piper"], path)
    feeds = in_declared_types(MODELS["piper"].feeds(2), onnx.load(path).graph)
    wide = in_float32(onnx.load(path))
    onnx.save(wide, wide_path)
    (expected,) = run_onnxruntime(wide_path, in_declared_types(feeds, wide.graph))
    with epkit.InferenceSession(path, providers=["cpu"], strict=True) as session:
        error = relative_error(session.run(None, feeds), [expected.astype(np.float16)])
    assert error <= FLOAT16_TOLERANCE


def assert_agrees_on_minilm(path, mark, oracle):
    graph = onnx.load(path).graph
    assert mark in {node.op_type for node in graph.node}
    feeds = in_declared_types(MODELS["minilm"].feeds(2), graph)
    with epkit.InferenceSession(path, providers=["cpu"], strict=True) as session:
        assert relative_error(session.run(None, feeds), oracle(path, feeds)) <= TOLERANCE
    path.unlink()


def run_onnxruntime(path, feeds):
    return onnxruntime_session(path).run(None, feeds)


def test_minilm_optimized_and_then_quantized(tmp_path):
    path = tmp_path / "rewritten.onnx"
    REWRITES["transformer"](MODELS["minilm"], path)
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(onnx.load(path), path, extra_options=options)
    assert_agrees_on_minilm(path, "QEmbedLayerNormalization", expected_of_quantized)


@pytest.mark.parametrize("kind", [MatMulBnb4Quantizer.FP4, MatMulBnb4Quantizer.NF4])
def test_minilm_in_the_formats_of_bitsandbytes(kind, tmp_path):
    path = tmp_path / "rewritten.onnx"
    quantizer = MatMulBnb4Quantizer(onnx.load(prepare(MODELS["minilm"])), kind, block_size=64)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    assert_agrees_on_minilm(path, "MatMulBnb4", run_onnxruntime)
