"""The types of the values in a graph."""

from __future__ import annotations

import enum
import functools
from typing import Any, TypeAlias

import numpy as np

from epkit_graph.support.frozen import frozen

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

Dim: TypeAlias = int | str | None
"""A size, the name of a size that is known only at run time, or nothing known."""

Shape: TypeAlias = tuple[Dim, ...]


class DataType(enum.IntEnum):
    """An element type, numbered and named as in ONNX."""

    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    STRING = 8
    BOOL = 9
    FLOAT16 = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BFLOAT16 = 16
    FLOAT8E4M3FN = 17
    FLOAT8E4M3FNUZ = 18
    FLOAT8E5M2 = 19
    FLOAT8E5M2FNUZ = 20
    UINT4 = 21
    INT4 = 22
    FLOAT4E2M1 = 23
    FLOAT8E8M0 = 24
    UINT2 = 25
    INT2 = 26
    FLOAT6E2M3 = 27
    FLOAT6E3M2 = 28

    @property
    def numpy(self) -> np.dtype[Any]:
        """How arrays hold this type: strings as `str` objects, narrow types one to a byte."""
        return _to_numpy(self)

    @staticmethod
    def of(dtype: np.dtype[Any]) -> DataType:
        """The element type of an array's dtype. Raises `KeyError` if ONNX has none."""
        return _from_numpy(dtype)

    def __str__(self) -> str:
        return self.name.lower()


_NUMPY_NAMES = {DataType.FLOAT: "float32", DataType.DOUBLE: "float64", DataType.STRING: "object"}
_ML_DTYPES_NAMES = {
    DataType.BFLOAT16: "bfloat16",
    DataType.FLOAT8E4M3FN: "float8_e4m3fn",
    DataType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    DataType.FLOAT8E5M2: "float8_e5m2",
    DataType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    DataType.UINT4: "uint4",
    DataType.INT4: "int4",
    DataType.FLOAT4E2M1: "float4_e2m1fn",
    DataType.FLOAT8E8M0: "float8_e8m0fnu",
    DataType.UINT2: "uint2",
    DataType.INT2: "int2",
    DataType.FLOAT6E2M3: "float6_e2m3fn",
    DataType.FLOAT6E3M2: "float6_e3m2fn",
}
_BY_NAME = {(_NUMPY_NAMES | _ML_DTYPES_NAMES).get(dtype, str(dtype)): dtype for dtype in DataType}


@functools.cache
def _to_numpy(dtype: DataType) -> np.dtype[Any]:
    if dtype in _ML_DTYPES_NAMES:
        import ml_dtypes  # Most models never need it.

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _ML_DTYPES_NAMES[dtype]))
        return narrow
    return np.dtype(_NUMPY_NAMES.get(dtype, str(dtype)))


@functools.lru_cache(maxsize=128)
def _from_numpy(dtype: np.dtype[Any]) -> DataType:
    return DataType.STRING if dtype.kind in "UST" else _BY_NAME[dtype.name]


@frozen(slots=True)
class TensorType:
    """A tensor, passed as an array. `shape` is `None` when even the rank is unknown."""

    dtype: DataType
    shape: Shape | None = None

    def __str__(self) -> str:
        return f"tensor({self.dtype})"


@frozen(slots=True)
class SequenceType:
    """A sequence, passed as a list."""

    element: ValueType | None

    def __str__(self) -> str:
        return f"seq({self.element})"


@frozen(slots=True)
class OptionalType:
    """A value that may be absent, passed as itself or as `None`."""

    element: ValueType | None

    def __str__(self) -> str:
        return f"optional({self.element})"


@frozen(slots=True)
class MapType:
    """A map, passed as a dict."""

    key: DataType
    value: ValueType | None

    def __str__(self) -> str:
        return f"map({self.key},{self.value})"


ValueType: TypeAlias = TensorType | SequenceType | OptionalType | MapType


def without_shapes(value_type: ValueType | None) -> ValueType | None:
    match value_type:
        case TensorType(dtype, shape) if shape is not None:
            return TensorType(dtype)
        case SequenceType(element) | OptionalType(element):
            return type(value_type)(without_shapes(element))
        case MapType(key, value):
            return MapType(key, without_shapes(value))
    return value_type
