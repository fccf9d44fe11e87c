"""Turns the tensors of a model into constants, checking them now and reading large ones later."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import onnx

from epkit_graph.errors import InvalidModel, ModelNotFound, OutOfMemory
from epkit_graph.ir.graph import Value
from epkit_graph.ir.limits import MAX_ELEMENTS, MAX_RANK
from epkit_graph.ir.protos import element_type
from epkit_graph.ir.types import Array, DataType, TensorType
from epkit_graph.load import wire
from epkit_graph.load.storage import ExternalFiles, Storage

PACKED_BITS = {
    DataType.INT2: 2,
    DataType.UINT2: 2,
    DataType.INT4: 4,
    DataType.UINT4: 4,
    DataType.FLOAT4E2M1: 4,
    DataType.FLOAT6E2M3: 6,
    DataType.FLOAT6E3M2: 6,
}
_TYPES_OF_FIELD = {
    wire.RAW_DATA: frozenset(DataType) - {DataType.STRING},
    wire.FLOAT_DATA: frozenset({DataType.FLOAT, DataType.COMPLEX64}),
    wire.DOUBLE_DATA: frozenset({DataType.DOUBLE, DataType.COMPLEX128}),
}


class Deferred:
    """The contents of a constant, produced on demand and shared while anyone holds them."""

    __slots__ = ("_last", "_name", "_produce")

    def __init__(self, name: str, produce: Callable[[], Array]) -> None:
        self._name = name
        self._produce = produce
        self._last: weakref.ref[Array] | None = None

    def __call__(self) -> Array:
        array = self._last() if self._last else None
        if array is None:
            try:
                array = self._produce()
            except MemoryError:
                raise OutOfMemory(f"the tensor {self._name!r} does not fit in memory") from None
            array.flags.writeable = False
            self._last = weakref.ref(array)
        return array


class TensorReader:
    """Reads the tensors of one model. What it returns does not refer to the messages."""

    def __init__(self, storage: Storage | None = None, files: ExternalFiles | None = None) -> None:
        self._storage = storage
        self._files = files or ExternalFiles(None)

    def dense(self, name: str, tensor: onnx.TensorProto) -> Value:
        try:
            return self._dense(name, tensor)
        except (InvalidModel, ModelNotFound) as error:
            raise type(error)(f"tensor {name!r}: {error.cause}") from None

    def sparse(self, name: str, tensor: onnx.SparseTensorProto) -> Value:
        values = contents(self.dense(name, tensor.values))
        indices = contents(self.dense(name, tensor.indices))
        try:
            shape = _checked_shape(tensor.dims)
            positions = _flat_positions(indices, values, shape)
        except InvalidModel as error:
            raise InvalidModel(f"sparse tensor {name!r}: {error.cause}") from None

        def densify() -> Array:
            is_text = values.dtype == object
            dense = np.full(shape, "", object) if is_text else np.zeros(shape, values.dtype)
            dense.reshape(-1)[positions] = values
            return dense

        return Value(name, TensorType(DataType.of(values.dtype), shape), Deferred(name, densify))

    def _dense(self, name: str, tensor: onnx.TensorProto) -> Value:
        dtype = element_type(tensor.data_type)
        shape = _checked_shape(tensor.dims)
        span = self._span(tensor, dtype, shape) if tensor.external_data else None
        if span is None:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise InvalidModel("its data is external, but no location is given")
            array = _inline_contents(tensor, dtype, shape)
            array.flags.writeable = False
            return Value(name, TensorType(dtype, shape), array)

        storage, offset, length = span
        _check_length(length, dtype, shape)
        alignment = dtype.numpy.alignment
        load = Deferred(
            name, lambda: _decode(storage.read(offset, length, alignment), dtype, shape)
        )
        return Value(name, TensorType(dtype, shape), load if length >= wire.LARGE_BYTES else load())

    def _span(
        self, tensor: onnx.TensorProto, dtype: DataType, shape: tuple[int, ...]
    ) -> tuple[Storage, int, int] | None:
        """Where the contents are stored, if not in the message."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if wire.SPAN_KEY in entries and self._storage is not None:
            field, offset, length = map(int, entries[wire.SPAN_KEY].split())
            if dtype not in _TYPES_OF_FIELD[field]:
                raise InvalidModel(f"its data is in a field that cannot hold {dtype} elements")
            return self._storage, offset, length
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        if dtype is DataType.STRING:
            raise InvalidModel("strings cannot be kept as external data")

        location = str(entries.get("location", ""))
        file = self._files.open(location)
        try:
            offset = int(entries.get("offset") or 0)
            length = int(entries.get("length") or 0) or _stored_length(dtype, shape)
        except ValueError:
            raise InvalidModel("the offset or length of its external data is no number") from None
        if offset < 0 or length < 0 or offset + length > file.size:
            raise InvalidModel(
                f"its {length} bytes at offset {offset} lie past the end of {location!r}, which "
                f"has {file.size} bytes. It may be an incomplete download or a Git LFS pointer."
            )
        return file, offset, length


def contents(constant: Value) -> Array:
    """The contents of a value that is known to be constant."""
    array = constant.constant
    assert array is not None
    return array


def _checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(dims[:])
    if len(shape) > MAX_RANK:
        raise InvalidModel(f"it has {len(shape)} axes, and the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InvalidModel(f"its shape {list(shape)} has a negative size")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise InvalidModel(f"its shape {list(shape)} is too large for any memory")
    return shape


def _stored_length(dtype: DataType, shape: tuple[int, ...]) -> int:
    bits = PACKED_BITS.get(dtype) or 8 * dtype.numpy.itemsize
    return (math.prod(shape) * bits + 7) // 8


def _check_length(length: int, dtype: DataType, shape: tuple[int, ...]) -> None:
    if length != (needed := _stored_length(dtype, shape)):
        raise InvalidModel(f"it has {length} bytes, but {dtype}{list(shape)} takes {needed}")


def _inline_contents(tensor: onnx.TensorProto, dtype: DataType, shape: tuple[int, ...]) -> Array:
    if dtype is DataType.STRING:
        if len(tensor.string_data) != math.prod(shape):
            raise InvalidModel(f"its {len(tensor.string_data)} strings do not fill {list(shape)}")
        texts = [text.decode(errors="surrogateescape") for text in tensor.string_data]
        return np.array(texts, object).reshape(shape)
    if raw := tensor.raw_data:
        _check_length(len(raw), dtype, shape)
        return _decode(np.frombuffer(raw, np.uint8), dtype, shape)

    field = onnx.helper.tensor_dtype_to_field(dtype)
    stored = onnx.helper.tensor_dtype_to_storage_tensor_dtype(dtype)
    numbers = np.array(getattr(tensor, field), DataType(stored).numpy)
    if numbers.dtype.kind in "iu":  # Each holds the bits of one element, or of one packed byte.
        numbers = numbers.astype(f"u{dtype.numpy.itemsize}", copy=False)
    if PACKED_BITS.get(dtype) == 6 and numbers.size == math.prod(shape):  # Not packed here.
        numbers &= 0x3F
        return numbers.view(dtype.numpy).reshape(shape)
    _check_length(numbers.nbytes, dtype, shape)
    return _decode(numbers.view(np.uint8), dtype, shape)


def _decode(data: Array, dtype: DataType, shape: tuple[int, ...]) -> Array:
    if dtype in PACKED_BITS:
        data = _unpack(data, PACKED_BITS[dtype])[: math.prod(shape)]
    elif dtype is DataType.BOOL:
        data = data != 0  # Native code may assume that a bool is 0 or 1.
    return data.view(dtype.numpy).reshape(shape)


def _unpack(data: Array, bits: int) -> Array:
    """One byte for each group of `bits`, the least significant first."""
    if 8 % bits:
        stream = np.unpackbits(data, bitorder="little")
        groups = stream[: stream.size // bits * bits].reshape(-1, bits)
        return np.packbits(groups, axis=1, bitorder="little").reshape(-1)
    unpacked = np.empty((data.size, 8 // bits), np.uint8)
    for index in range(8 // bits):
        unpacked[:, index] = (data >> (index * bits)) & ((1 << bits) - 1)
    return unpacked.reshape(-1)


def _flat_positions(indices: Array, values: Array, shape: tuple[int, ...]) -> Array:
    is_flat = indices.shape == values.shape
    fits = is_flat or indices.shape == (values.size, len(shape))
    if values.ndim != 1 or indices.dtype.kind != "i" or not fits:
        raise InvalidModel("its indices do not match its values")
    indices = indices.astype(np.int64)
    bounds = np.array(math.prod(shape) if is_flat else shape, np.int64)
    if ((indices < 0) | (indices >= bounds)).any():
        raise InvalidModel(f"an index lies outside its shape, {list(shape)}")
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return indices if is_flat else indices @ np.array(strides, np.int64)
