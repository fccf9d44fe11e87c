"""Preparing features: the scalers, imputers and encoders of ai.onnx.ml, and counting n-grams."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from epkit.sdk import Array, DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, kernel_named, lowers

_LISTS = {"strings": DataType.STRING, "int64s": DataType.INT64, "floats": DataType.FLOAT}
_DEFAULTS = {
    DataType.STRING: "default_string",
    DataType.FLOAT: "default_float",
    DataType.DOUBLE: "default_float",
}
_INTEGERS = (DataType.INT32, DataType.INT64)


def _listed(node: Node, prefix: str) -> Array:
    """The one attribute that is given among `prefix`_strings, `prefix`_int64s and so on."""
    given: list[Array] = [
        np.array(items, dtype.numpy)
        for suffix, dtype in _LISTS.items()
        if (items := node.attributes.get(f"{prefix}_{suffix}"))
    ]
    if (tensor := node.attributes.get(f"{prefix}_tensor")) is not None:
        given.append(tensor.reshape(-1))
    if len(given) != 1:
        raise InvalidModel(f"exactly one {prefix}_* attribute must be given", node=node.name)
    return given[0]


def _real(builder: Builder, node: Node) -> Value:
    x = required(node, 0)
    return builder.cast(x, DataType.FLOAT if x.dtype is DataType.FLOAT else DataType.DOUBLE)


def _per_feature(numbers: Any, dtype: DataType) -> Value:
    return constant(np.squeeze(numbers).astype(dtype.numpy), dtype)


@lowers("ai.onnx.ml.Scaler")
def _scaler(builder: Builder, node: Node) -> None:
    x = _real(builder, node)
    dtype = x.dtype or DataType.DOUBLE
    offset = _per_feature(node.attributes.get("offset") or 0, dtype)
    scale = _per_feature(node.attributes.get("scale") or 1, dtype)
    centred = builder.op(kernels.Sub(x, offset))
    if dtype is DataType.FLOAT:
        builder.op(kernels.Mul(centred, scale), into=node.output())
    else:
        builder.cast(builder.op(kernels.Mul(centred, scale)), DataType.FLOAT, into=node.output())


@lowers("ai.onnx.ml.Binarizer")
def _binarizer(builder: Builder, node: Node) -> None:
    x = _real(builder, node)
    threshold = constant(node.attributes["threshold"], x.dtype or DataType.DOUBLE)
    above = builder.op(kernels.Greater(x, threshold), dtype=DataType.BOOL)
    builder.cast(above, required(node, 0).dtype or DataType.FLOAT, into=node.output())


@lowers("ai.onnx.ml.Imputer")
def _imputer(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    dtype = x.dtype or DataType.FLOAT
    kind = "int64" if dtype in _INTEGERS else "float"
    replaced = node.attributes[f"replaced_value_{kind}"]
    imputed = node.attributes.get(f"imputed_value_{kind}s")
    if not imputed:
        raise InvalidModel(f"an input of {dtype} needs imputed_value_{kind}s", node=node.name)
    if math.isnan(replaced):
        missing = builder.op(kernels.IsNaN(x), dtype=DataType.BOOL)
    else:
        missing = builder.op(kernels.Equal(x, _per_feature(replaced, dtype)), dtype=DataType.BOOL)
    builder.op(kernels.Where(missing, _per_feature(imputed, dtype), x), into=node.output())


@lowers("ai.onnx.ml.Normalizer", "ai.onnx.ml.FeatureVectorizer")
def _on_floats(builder: Builder, node: Node) -> None:
    inputs = [builder.cast(required(node, i), DataType.FLOAT) for i in range(len(node.inputs))]
    builder.emit(kernel_named(node.op).from_node(node, inputs), node.outputs)


def _emit_lookup(builder: Builder, node: Node, keys: Array, values: Array) -> None:
    dtype = DataType.of(values.dtype)
    default = node.attributes.get("default_tensor")
    if default is None:
        default = np.array(node.attributes[_DEFAULTS.get(dtype, "default_int64")]).astype(
            dtype.numpy
        )
    if default.size != 1 or default.dtype != values.dtype:
        raise InvalidModel(f"the default is not one element of {dtype}", node=node.name)
    if len(keys) != len(values):
        raise InvalidModel(f"there are {len(keys)} keys for {len(values)} values", node=node.name)
    table = constant(np.concatenate([values, default.reshape(1)]), dtype)
    builder.emit(kernels.Lookup(required(node, 0), table, keys=keys), node.outputs)


def _emit_two_way_lookup(builder: Builder, node: Node, texts: Any, numbers: Any) -> None:
    pair = np.array(texts, object), np.array(numbers, np.int64)
    keys, values = pair if required(node, 0).dtype is DataType.STRING else reversed(pair)
    _emit_lookup(builder, node, keys, values)


@lowers("ai.onnx.ml.LabelEncoder")
def _label_encoder(builder: Builder, node: Node) -> None:
    if node.version == 1:
        classes = node.attributes.get("classes_strings", ())
        _emit_two_way_lookup(builder, node, classes, range(len(classes)))
    else:
        _emit_lookup(builder, node, _listed(node, "keys"), _listed(node, "values"))


@lowers("ai.onnx.ml.CategoryMapper")
def _category_mapper(builder: Builder, node: Node) -> None:
    given: Mapping[str, Any] = node.attributes
    _emit_two_way_lookup(builder, node, given.get("cats_strings", ()), given.get("cats_int64s", ()))


def _words(builder: Builder, node: Node) -> Value:
    x = required(node, 0)
    return x if x.dtype is DataType.STRING else builder.cast(x, DataType.INT64)


@lowers("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(builder: Builder, node: Node) -> None:
    categories, zeros = _listed(node, "cats"), node.attributes["zeros"]
    encoder = kernels.OneHotEncoder(_words(builder, node), categories=categories, zeros=zeros)
    builder.emit(encoder, node.outputs)


@lowers("TfIdfVectorizer")
def _tf_idf_vectorizer(builder: Builder, node: Node) -> None:
    vectorizer = kernels.TfIdfVectorizer.from_node(node, [_words(builder, node)])
    vectorizer.pool = _listed(node, "pool")
    builder.emit(vectorizer, node.outputs)


direct("ai.onnx.ml.ArrayFeatureExtractor")
