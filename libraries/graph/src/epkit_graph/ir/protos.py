"""Types and plain attributes, to and from their protobuf messages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.limits import MAX_NESTING, MAX_RANK
from epkit_graph.ir.types import (
    Array,
    DataType,
    Dim,
    MapType,
    OptionalType,
    SequenceType,
    TensorType,
    ValueType,
)

_ELEMENT_TYPES = {int(dtype): dtype for dtype in DataType}


def element_type(number: int) -> DataType:
    if number not in _ELEMENT_TYPES:
        raise InvalidModel(f"{number} is not the number of an element type")
    return _ELEMENT_TYPES[number]


def read_type(proto: onnx.TypeProto, *, shapes: bool = True, depth: int = 0) -> ValueType | None:
    """The type, or `None` where the message leaves it open."""
    kind = proto.WhichOneof("value")
    if kind in ("tensor_type", "sparse_tensor_type"):
        tensor = getattr(proto, kind)
        if not tensor.elem_type:
            return None
        if not shapes or not tensor.HasField("shape"):
            return TensorType(element_type(tensor.elem_type))
        if len(tensor.shape.dim) > MAX_RANK:
            raise InvalidModel(f"a tensor has more axes than the limit of {MAX_RANK}")
        return TensorType(element_type(tensor.elem_type), tuple(map(_read_dim, tensor.shape.dim)))
    if depth >= MAX_NESTING:
        raise InvalidModel(f"a type is nested deeper than the limit of {MAX_NESTING}")
    if kind == "sequence_type":
        return SequenceType(
            read_type(proto.sequence_type.elem_type, shapes=shapes, depth=depth + 1)
        )
    if kind == "optional_type":
        return OptionalType(
            read_type(proto.optional_type.elem_type, shapes=shapes, depth=depth + 1)
        )
    if kind == "map_type":
        value = read_type(proto.map_type.value_type, shapes=shapes, depth=depth + 1)
        return MapType(element_type(proto.map_type.key_type), value)
    return None


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None  # Paddle writes -1 for "any".
    return text(dim.dim_param) or None


def write_type(value_type: ValueType | None) -> onnx.TypeProto:
    match value_type:
        case TensorType(dtype, shape):
            return onnx.helper.make_tensor_type_proto(dtype, shape)
        case SequenceType(element):
            return onnx.helper.make_sequence_type_proto(write_type(element))
        case OptionalType(element):
            return onnx.helper.make_optional_type_proto(write_type(element))
        case MapType(key, value):
            return onnx.helper.make_map_type_proto(key, write_type(value))
    return onnx.TypeProto()


def text(field: str | bytes) -> str:
    """A `string` field, which protobuf hands over as bytes when it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")  # Custom operators keep binary data in strings.


def _decode_all(items: list[bytes]) -> tuple[str, ...]:
    """Equal items share one string: a forest names one of a few tests for each of its nodes."""
    texts = {item: _decode(item) for item in set(items)}
    return tuple([texts[item] for item in items])


def _encode(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode(errors="surrogateescape")


PLAIN_READERS: Mapping[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda attribute: attribute.i,
    AttributeProto.FLOAT: lambda attribute: attribute.f,
    AttributeProto.STRING: lambda attribute: _decode(attribute.s),
    AttributeProto.INTS: lambda attribute: tuple(attribute.ints[:]),
    AttributeProto.FLOATS: lambda attribute: tuple(attribute.floats[:]),
    AttributeProto.STRINGS: lambda attribute: _decode_all(attribute.strings[:]),
    AttributeProto.TYPE_PROTO: lambda attribute: read_type(attribute.tp),
    AttributeProto.TYPE_PROTOS: lambda attribute: tuple(map(read_type, attribute.type_protos)),
}
"""By attribute type, for those that hold neither tensors nor graphs."""


def write_tensor(name: str, array: Array) -> onnx.TensorProto:
    if array.dtype.kind != "O":
        return onnx.numpy_helper.from_array(array, name)
    strings = map(_encode, array.flat)
    return onnx.TensorProto(
        name=name, data_type=onnx.TensorProto.STRING, dims=array.shape, string_data=strings
    )


def write_attribute(name: str, value: Any, kind: int | None = None) -> AttributeProto:
    """Any attribute but a graph. Without `kind`, the value's own type decides."""
    if isinstance(value, tuple):
        value = [_attribute_item(item) for item in value]
        kind = kind or (None if value else AttributeProto.INTS)
    else:
        value = _attribute_item(value)
    return onnx.helper.make_attribute(name, value, attr_type=kind)


def _attribute_item(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return _encode(value)
    if isinstance(value, np.ndarray):
        return write_tensor("", value)
    if value is None or isinstance(value, ValueType):
        return write_type(value)
    return value
