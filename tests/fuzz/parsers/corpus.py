"""Intact models that between them use each part of the formats."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from epkit_graph.load.wire import LARGE_BYTES

_HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3, "local" : 1]>'
_SIDE = int((LARGE_BYTES // 4) ** 0.5)
_X = {"x": np.linspace(-1, 1, 2 * _SIDE, dtype=np.float32).reshape(2, _SIDE)}
_ROWS = f"float[n, {_SIDE}]"


class Sample(NamedTuple):
    model: bytes
    feeds: dict


def samples():
    builders = [_large_weights, _bodies_and_functions, _convolution, _odd_tensors, _trees]
    return [Sample(build().SerializeToString(), _X) for build in builders]


def with_external_data(folder):
    """Its data file is written into `folder`."""
    onnx.save(_large_weights(), folder / "intact.onnx", save_as_external_data=True, location="data")
    return Sample((folder / "intact.onnx").read_bytes(), _X)


def _parse(text, **weights):
    model = onnx.parser.parse_model(_HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _large_weights():
    """Each of the fields that the scanner cuts out."""
    model = _parse(
        f"""g ({_ROWS} x) => (double[n, {_SIDE}] y) {{
            a = MatMul (x, raw)
            b = Gemm <transB = 1> (a, floats)
            c = Cast <to = 11> (b)
            y = MatMul (c, doubles)
        }}""",
        raw=_normal(_SIDE, _SIDE),
    )
    for name, dtype in (("floats", TensorProto.FLOAT), ("doubles", TensorProto.DOUBLE)):
        values = _normal(_SIDE * _SIDE).tolist()
        model.graph.initializer.append(helper.make_tensor(name, dtype, [_SIDE, _SIDE], values))
    helper.set_model_props(model, {"author": "nobody"})
    return model


def _bodies_and_functions():
    model = _parse(
        f"""g ({_ROWS} x, float[1] offset) => ({_ROWS} y)
            <int64 trips = {{2}}, float[1] offset = {{1}}> {{
            shifted = Add (x, offset)
            a = local.Scale <by = 2.0> (shifted)
            y = Loop (trips, "", a) <body = b (int64 i, bool c, {_ROWS} v) => (bool c, {_ROWS} u) {{
                w = Constant <value = float[1] {{0}}> ()
                u = If (c) <
                    then_branch = t () => ({_ROWS} p) {{ p = MatMul (v, w) }},
                    else_branch = e () => ({_ROWS} q) {{ q = Neg (v) }}
                >
            }}>
        }}
        <domain: "local", opset_import: ["" : 21]>
        Scale <by> (p) => (q) {{ k = Constant <value_float: float = @by> ()\n q = Mul (p, k) }}"""
    )
    constant = model.graph.node[-1].attribute[0].g.node[0]
    constant.attribute[0].t.CopyFrom(numpy_helper.from_array(_normal(_SIDE, _SIDE)))
    return model


def _convolution():
    return _parse(
        f"""g ({_ROWS} x) => (float[n, 8] y) <int64[4] shape = {{-1, 4, 4, 4}}> {{
            image = Reshape (x, shape)
            a = Conv <pads = [1, 1, 1, 1], strides = [1, 1]> (image, filters, bias)
            b = Relu (a)
            c = MaxPool <kernel_shape = [4, 4]> (b)
            d = Flatten (c)
            e = LayerNormalization (d, bias)
            y = Softmax (e)
        }}""",
        filters=_normal(8, 4, 3, 3),
        bias=_normal(8),
    )


def _odd_tensors():
    model = _parse(
        f"""g ({_ROWS} x) => ({_ROWS} y, string[2] words, seq({_ROWS}) both)
            <string[2] words = {{"a", "b"}}, float scale = {{0.5}}> {{
            steps = DequantizeLinear (nibbles, scale)
            a = Add (x, steps)
            y = Mul (a, sparse)
            both = SequenceConstruct (x, y)
        }}"""
    )
    nibbles = helper.make_tensor("nibbles", TensorProto.INT4, [_SIDE], [3, -2] * (_SIDE // 2))
    model.graph.initializer.append(nibbles)
    values = numpy_helper.from_array(_normal(2), "sparse")
    indices = numpy_helper.from_array(np.int64([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [_SIDE]))
    return model


def _trees():
    return _parse(
        f"""g ({_ROWS} x) => (string[n] label, seq(map(string, float)) scores) {{
            label, table = ai.onnx.ml.TreeEnsembleClassifier <
                classlabels_strings = ["no", "yes"], class_ids = [0, 1], class_nodeids = [1, 2],
                class_treeids = [0, 0], class_weights = [1.0, 1.0], nodes_featureids = [3, 0, 0],
                nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_nodeids = [0, 1, 2],
                nodes_treeids = [0, 0, 0], nodes_truenodeids = [1, 0, 0],
                nodes_falsenodeids = [2, 0, 0], nodes_values = [0.0, 0.0, 0.0]
            > (x)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (table)
        }}"""
    )
