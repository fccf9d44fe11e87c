"""How the model's values are held as QNN tensors.

Every float is a float32 tensor, every integer an int32 one, and the codes that QuantizeLinear
writes are unsigned. The host converts at the edges of a partition.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_qnn._builder import Builder
from epkit_qnn._program import BOOL, FLOAT, INT, Quantization, Sizes, Tensor, Type, Unsupported

NIBBLES = {DataType.INT4: 0, DataType.UINT4: 8}
"""The types of 4 bits, and the code in the middle of each."""

_FLOATS = (DataType.FLOAT, DataType.FLOAT16)
_SIGNED = (DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64)
_UNSIGNED = (DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64)
_STORAGE = {
    **dict.fromkeys(_FLOATS, FLOAT),
    **dict.fromkeys((*_SIGNED, *_UNSIGNED), INT),
    DataType.BOOL: BOOL,
}


def storage_of(dtype: DataType | None) -> Type:
    if dtype is None:
        raise Unsupported("QNN takes only tensors, of known types")
    if dtype not in _STORAGE:
        raise Unsupported(f"QNN has no {dtype} tensors")
    return _STORAGE[dtype]


def has_fixed_shape(value: Value) -> bool:
    return value.shape is not None and all(isinstance(size, int) for size in value.shape)


def fixed_shape(value: Value) -> Sizes:
    if not has_fixed_shape(value):
        raise Unsupported("QNN needs shapes in advance, and one of this node's cannot be inferred")
    return tuple(size for size in value.shape or () if isinstance(size, int))


def code_shift(dtype: Type) -> int:
    """What is added to codes of this type to make them unsigned."""
    return -int(np.iinfo(dtype).min)


def unsigned_codes(dtype: Type, quantization: Quantization) -> tuple[Type, Quantization]:
    """The same real numbers in unsigned codes, for which HTP has the most operators."""
    zero_points = tuple(point + code_shift(dtype) for point in quantization.zero_points)
    return np.dtype(f"u{dtype.itemsize}"), replace(quantization, zero_points=zero_points)


def flip_sign(codes: Array, dtype: Type) -> Array:
    """Signed codes as unsigned ones, or back."""
    if codes.dtype == dtype:
        return codes
    bits = codes.view(f"u{dtype.itemsize}") ^ (1 << (8 * dtype.itemsize - 1))
    return np.asarray(bits).view(dtype)


class Values:
    """The tensor for each value of one partition.

    Attributes:
        feeds: The graph's inputs, and the value that each is made from on the host.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._computed: dict[Value, Tensor] = {}
        self._given: dict[tuple[Value, Quantization | None], Tensor] = {}
        self.feeds: dict[Tensor, Value] = {}

    def define(self, values: Sequence[Value | None], tensors: Sequence[Tensor | None]) -> None:
        for index, value in enumerate(values):
            if value is None:
                continue
            tensor = tensors[index] if index < len(tensors) else None
            if tensor is None:
                raise Unsupported(f"QNN cannot compute its output {index}")
            if not tensor.quantization and tensor.dtype != storage_of(value.dtype):
                raise Unsupported(f"QNN computes {tensor}, but the model has {value.dtype}")
            if has_fixed_shape(value) and value.shape != tensor.shape:
                raise Unsupported(f"QNN computes {tensor}, but the model has shape {value.shape}")
            self._computed[value] = tensor

    def computed(self, value: Value) -> Tensor:
        return self._computed[value]

    def plain(self, value: Value) -> Tensor:
        """The value as ordinary numbers."""
        tensor = self._computed.get(value)
        if tensor is None:
            return self._from_outside(value, storage_of(value.dtype), None)
        if tensor.quantization is None:
            return tensor
        (integers,) = self._builder.emit("Cast", [tensor], [Tensor(tensor.shape, INT)])
        shift = code_shift(_numpy_type(value))
        return self._builder.sub(integers, shift) if shift else integers

    def codes(self, value: Value, quantization: Quantization) -> Tensor:
        """The value as a quantized tensor. Only weights and biases stay signed."""
        if value.dtype in NIBBLES and value.constant is not None:
            return _nibbles(value.constant, NIBBLES[value.dtype], quantization)
        dtype = _numpy_type(value)
        if value.is_constant and (quantization.axis is not None or dtype == INT):
            return self._from_outside(value, dtype, quantization)
        if quantization.axis is not None or dtype.itemsize > 2:
            raise Unsupported("QNN quantizes activations with one scale, to 8 or 16 bits")
        stored, quantization = unsigned_codes(dtype, quantization)
        tensor = self._computed.get(value)
        if tensor is None:
            return self._from_outside(value, stored, quantization)
        if tensor.quantization != quantization:
            # HTP's optimiser turns a cast to codes into a change of scale, which alters them.
            raise Unsupported(
                "its codes were not written with the parameters that they are read with"
            )
        return tensor

    def as_codes(self, value: Value | None) -> Tensor | None:
        """The value's tensor, if it was computed as a quantized one."""
        tensor = self._computed.get(value) if value else None
        return tensor if tensor and tensor.quantization else None

    def _from_outside(self, value: Value, dtype: Type, quantization: Quantization | None) -> Tensor:
        if (value, quantization) not in self._given:
            tensor = Tensor(fixed_shape(value), dtype, quantization)
            # QNN cannot be given an empty tensor, but its shape tells all about it.
            contents = value.constant if tensor.size else np.empty(tensor.shape, dtype)
            if contents is None:
                self.feeds[tensor] = value
            elif quantization:
                tensor.contents = flip_sign(contents, dtype)
            else:
                tensor.contents = _narrowed(contents, dtype)
            self._given[value, quantization] = tensor
        return self._given[value, quantization]


def _nibbles(codes: Array, middle: int, quantization: Quantization) -> Tensor:
    zero_points = tuple(point - middle for point in quantization.zero_points)
    if quantization.axis is None or any(zero_points):
        raise Unsupported(
            "HTP takes 4-bit codes only as symmetric weights with a scale per channel"
        )
    narrow = replace(quantization, zero_points=zero_points, bits=4)
    return Tensor(codes.shape, np.dtype(np.int8), narrow, codes.astype(np.int8) - np.int8(middle))


def _narrowed(contents: Array, dtype: Type) -> Array:
    narrow = contents.astype(dtype, copy=False)
    if dtype == INT and not np.array_equal(narrow, contents):
        raise Unsupported("a constant does not fit in int32, QNN's widest integer")
    return narrow


def _numpy_type(value: Value) -> Type:
    if value.dtype is None or storage_of(value.dtype) != INT:
        raise Unsupported(f"QNN has no quantized {value.dtype} tensors")
    return value.dtype.numpy
