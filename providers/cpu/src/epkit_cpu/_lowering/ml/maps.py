"""The operators of ai.onnx.ml that take or give maps, which are Python dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from epkit.sdk import Array, DataType, InvalidModel, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required, result_type
from epkit_cpu._lowering.ml.scoring import class_labels, label_tensor
from epkit_cpu._python_steps import Function
from epkit_cpu._registry import in_python, lowers

# A dense row is made in Python, outside the run's check on allocations.
_MAX_MAP_LENGTH = 1 << 28


def _checked(given: Any) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"expected a dict, got {type(given).__name__}")
    return given


def _row(length: int, entries: Mapping[int, Any], dtype: DataType, blank: Any) -> Array:
    row = np.full((1, length), blank, dtype.numpy)
    try:
        row[0, list(entries)] = np.array(list(entries.values()), dtype.numpy)
    except (TypeError, OverflowError, IndexError) as error:
        raise ValueError(f"the map's entries do not convert to {dtype}: {error}") from None
    return row


@lowers("ai.onnx.ml.ZipMap")
def _zip_map(builder: Builder, node: Node) -> None:
    labels = label_tensor(class_labels(node))
    builder.emit(kernels.ZipMap(required(node, 0), labels), node.outputs)


@in_python("ai.onnx.ml.DictVectorizer")
def _dict_vectorizer(node: Node) -> Function:
    words = node.attributes.get("string_vocabulary") or node.attributes.get("int64_vocabulary")
    if not words:
        raise InvalidModel("DictVectorizer has no vocabulary", node=node.name)
    columns: dict[Any, list[int]] = {}
    for column, word in enumerate(words):
        columns.setdefault(word, []).append(column)
    dtype, length = result_type(node), len(words)

    def vectorize(given: Any) -> list[Array]:
        entries = {
            at: value for key, value in _checked(given).items() for at in columns.get(key, ())
        }
        return [_row(length, entries, dtype, "" if dtype is DataType.STRING else 0)]

    return vectorize


@in_python("ai.onnx.ml.CastMap")
def _cast_map(node: Node) -> Function:
    dtype, form, length = result_type(node), node.attributes["map_form"], node.attributes["max_map"]
    if form not in ("DENSE", "SPARSE"):
        raise InvalidModel(f"the map form {form!r} is unknown", node=node.name)
    if form == "SPARSE" and not 0 < length <= _MAX_MAP_LENGTH:
        raise InvalidModel(f"max_map must be between 1 and {_MAX_MAP_LENGTH}", node=node.name)
    blank = "0.f" if dtype is DataType.STRING else 0

    def converted(value: Any) -> Any:
        return f"{value:f}" if dtype is DataType.STRING and not isinstance(value, str) else value

    def cast_map(given: Any) -> list[Array]:
        items = sorted(_checked(given).items())
        if form == "DENSE":
            entries = {at: converted(value) for at, (_, value) in enumerate(items)}
            return [_row(len(entries), entries, dtype, blank)]
        if items and items[0][0] < 0:
            raise ValueError(f"the key {items[0][0]} is negative")
        entries = {key: converted(value) for key, value in items if key < length}
        return [_row(length, entries, dtype, blank)]

    return cast_map
