"""Types and values whose form in C differs from epkit's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, MapType, OptionalType, SequenceType, TensorType, ValueType

Described: TypeAlias = tuple[int, int, "Described | list[tuple[int, str]] | None"]
"""An `ONNXType`; an element or key type; and the dimensions, or else the type inside."""

_UNKNOWN, _TENSOR, _SEQUENCE, _MAP, _OPTIONAL = 0, 1, 2, 3, 6
_LAST_SHARED_TYPE = DataType.FLOAT4E2M1
"""After this one, onnxruntime's numbers are not ONNX's."""


def describe(value_type: ValueType | None) -> Described:
    match value_type:
        case TensorType(dtype, shape):
            number = dtype if dtype <= _LAST_SHARED_TYPE else _UNKNOWN
            if shape is None:
                return _TENSOR, number, None
            dims = [(dim, "") if isinstance(dim, int) else (-1, dim or "") for dim in shape]
            return _TENSOR, number, dims
        case SequenceType(element):
            return _SEQUENCE, 0, describe(element)
        case OptionalType(element):
            return _OPTIONAL, 0, describe(element)
        case MapType(key, value):
            return _MAP, key, describe(value)
    return _UNKNOWN, 0, None


def array_of_strings(strings: Sequence[str], shape: tuple[int, ...]) -> Array:
    return np.array(strings, object).reshape(shape)


def unpack(packed: Array, element_type: int, shape: tuple[int, ...]) -> Array:
    """C has two 4-bit elements to a byte, the first in its low half. numpy has one."""
    halves = np.stack([packed & 15, packed >> 4], axis=1).ravel()
    return halves[: math.prod(shape)].view(DataType(element_type).numpy).reshape(shape)


def pack(array: Array) -> Array:
    halves = np.zeros(array.size + array.size % 2, np.uint8)
    halves[: array.size] = array.ravel().view(np.uint8) & 15
    packed: Array = halves[::2] | halves[1::2] << 4
    return packed


def join_map(keys: Array, values: Array) -> dict[Any, Any]:
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def split_map(mapping: dict[Any, Any], key_type: int, value_type: int) -> tuple[Array, Array]:
    """In the order of the keys, as in onnxruntime. A type is 0 if the model does not declare it."""
    keys = sorted(mapping)
    values = [mapping[key] for key in keys]
    return (
        np.array(keys, DataType(key_type).numpy if key_type else None),
        np.array(values, DataType(value_type).numpy if value_type else np.float32),
    )
