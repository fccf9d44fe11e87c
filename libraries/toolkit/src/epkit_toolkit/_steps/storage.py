"""A listing as bytes.

    header     magic, the format's version, the index's CRC-32 and length
    index      JSON: the values, the operations, and each array's type and shape
    arrays     the constants, in the index's order, each at a multiple of 64

Operations refer to arrays only by number, so the arrays could be kept elsewhere. They have no
checksum here, because core checks all the bytes that it stores.
"""

from __future__ import annotations

import json
import math
import mmap
import struct
import zlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from epkit.sdk import Array, CompileError, DataType, Node, TensorType, Value, reraise_interruption
from epkit_graph.support.sharing import one_copy_of
from epkit_toolkit._steps.listing import Listing, Operation

_MAGIC = b"EPKSTEPS"
_VERSION = 1
_HEADER = struct.Struct("<8sIIQ")
_ALIGNMENT = 64
_SMALL_BYTES = 64 << 10
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)


def write(listing: Listing, held: Mapping[Value, Value]) -> list[bytes | memoryview]:
    """Buffers that stand for their concatenation. Each constant is one, and is not copied.

    Args:
        held: The constants that are in memory, and need not be read from the model's file again.
    """
    writer = _Writer(held)
    described = {
        "inputs": writer.values(listing.inputs),
        "outputs": writer.values(listing.outputs),
        "operations": [writer.operation(each) for each in listing.operations],
    }
    described |= {"values": writer.described_values, "arrays": writer.described_arrays}
    index = json.dumps(described, separators=(",", ":")).encode()
    buffers: list[bytes | memoryview] = []
    size = 0
    header = _HEADER.pack(_MAGIC, _VERSION, zlib.crc32(index), len(index))
    parts: list[bytes | memoryview] = [header + index, *writer.buffers]
    for buffer in parts:
        padding = bytes(-size % _ALIGNMENT)
        buffers += [padding, buffer]
        size += len(padding) + len(buffer)
    return [buffer for buffer in buffers if len(buffer)]


def read(data: bytes | memoryview) -> Listing:
    """The listing. Raises `CompileError`.

    Its constants are views of `data` if that is small or a mapped file. Otherwise they are copies
    that all listings share, so that each shape's `data` can be freed.
    """
    view = memoryview(data).toreadonly().cast("B")
    if len(view) < _HEADER.size or view[: len(_MAGIC)] != _MAGIC:
        raise CompileError("the bytes are not a step list")
    _, version, checksum, length = _HEADER.unpack_from(view)
    if version != _VERSION:
        raise CompileError(f"the step list has format {version}, and this toolkit reads {_VERSION}")
    index = view[_HEADER.size : _HEADER.size + length]
    if len(index) != length or zlib.crc32(index) != checksum:
        raise CompileError("the step list is damaged: its index does not match its checksum")
    try:
        described = json.loads(bytes(index))
        arrays = _arrays(described["arrays"], view, _HEADER.size + length)
        if len(view) > _SMALL_BYTES and not isinstance(view.obj, mmap.mmap):
            arrays = list(map(one_copy_of, arrays))
        reader = _Reader(described, arrays)
        return Listing(
            tuple(filter(None, reader.values(described["inputs"]))),
            tuple(filter(None, reader.values(described["outputs"]))),
            tuple(map(reader.operation, described["operations"])),
        )
    except _DAMAGE as error:
        reraise_interruption()
        raise CompileError(f"the step list is damaged: {error}") from error


class _Writer:
    def __init__(self, held: Mapping[Value, Value]) -> None:
        self._held = held
        self.described_values: list[Any] = []
        self.described_arrays: list[Any] = []
        self.buffers: list[memoryview] = []
        self._numbers: dict[Value, int] = {}

    def operation(self, operation: Operation) -> dict[str, Any]:
        node = operation.node
        return {
            "node": [node.name, node.op_type, node.domain, node.version, node.origin],
            "inputs": self.values(node.inputs),
            "outputs": self.values(node.outputs),
            "attributes": {name: self._attribute(each) for name, each in node.attributes.items()},
            "operands": self.values(operation.operands),
            "names": operation.names,
            "on_host": operation.on_host,
            "prepared": operation.prepared,
        }

    def values(self, values: Sequence[Value | None]) -> list[int | None]:
        return [None if value is None else self._value(value) for value in values]

    def _value(self, value: Value) -> int:
        if value not in self._numbers:
            if value.type is not None and value.dtype is None:
                raise CompileError(f"a step list stores only tensors, and not {value.type}")
            self._numbers[value] = len(self._numbers)
            contents = self._held.get(value, value).constant
            array = None if contents is None else self._array(contents)
            self.described_values.append([value.name, value.dtype, value.shape, array])
        return self._numbers[value]

    def _array(self, array: Array) -> int:
        dtype, flat = DataType.of(array.dtype), array.ravel()
        strings = flat.tolist() if dtype is DataType.STRING else None
        if strings is None:
            self.buffers.append(flat.view(np.uint8).data)
        self.described_arrays.append([dtype, array.shape, strings])
        return len(self.described_arrays) - 1

    def _attribute(self, attribute: Any) -> Any:
        if isinstance(attribute, tuple | list):
            return [self._attribute(item) for item in attribute]
        if isinstance(attribute, np.ndarray):
            return {"array": self._array(attribute)}
        if isinstance(attribute, np.generic):
            return attribute.item()
        if isinstance(attribute, int | float | str | None):
            return attribute
        raise CompileError(f"a step list cannot store a {type(attribute).__name__} as an attribute")


def _arrays(described: Sequence[Any], view: memoryview, offset: int) -> list[Array]:
    arrays = []
    end = offset
    for number, shape, strings in described:
        dtype = DataType(number).numpy
        if dtype.hasobject:
            array = np.array([str(each) for each in strings], dtype)
            array.flags.writeable = False
        else:
            start = end + -end % _ALIGNMENT
            end = start + math.prod(shape) * dtype.itemsize
            array = np.frombuffer(view[start:end], dtype)
        arrays.append(array.reshape(shape))
    if end != len(view):
        raise ValueError(f"it has {len(view)} bytes, and should have {end}")
    return arrays


class _Reader:
    def __init__(self, described: Any, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._values = [self._value(*each) for each in described["values"]]

    def operation(self, described: Any) -> Operation:
        name, op_type, domain, version, origin = described["node"]
        attributes = {key: self._attribute(each) for key, each in described["attributes"].items()}
        wiring = self.values(described["inputs"]), self.values(described["outputs"])
        node = Node(
            name, op_type, domain, version, *wiring, MappingProxyType(attributes), origin=origin
        )
        return Operation(
            node,
            self.values(described["operands"]),
            tuple(described["names"]),
            described["on_host"],
            tuple(described["prepared"]),
        )

    def values(self, numbers: Sequence[int | None]) -> tuple[Value | None, ...]:
        return tuple(None if number is None else self._values[number] for number in numbers)

    def _value(self, name: str, dtype: int | None, shape: Any, array: int | None) -> Value:
        if array is not None:
            return Value.of(name, self._arrays[array])
        dims = None if shape is None else tuple(shape)
        return Value(name, None if dtype is None else TensorType(DataType(dtype), dims))

    def _attribute(self, described: Any) -> Any:
        if isinstance(described, list):
            return tuple(map(self._attribute, described))
        return self._arrays[described["array"]] if isinstance(described, dict) else described
