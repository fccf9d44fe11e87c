"""Calling the C API of the onnxruntime that loaded the plugin. Its objects are plain addresses."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeAlias

import numpy as np

from epkit.errors import Error
from epkit.sdk import Array, DataType, TensorType
from epkit_graph.ir.protos import text

Address: TypeAlias = int

_PATH: Any = ctypes.c_wchar_p if sys.platform == "win32" else c_char_p
"""What onnxruntime takes and gives the names of files as."""

_TENSOR = 1
"""Of `ONNXType`."""

_DTYPES = {
    **{int(dtype): dtype for dtype in DataType if dtype <= DataType.FLOAT4E2M1},
    24: DataType.UINT2,
    25: DataType.INT2,
    26: DataType.FLOAT8E8M0,
}
"""By onnxruntime's numbers, of which the last are not ONNX's."""


class HostError(Error, RuntimeError):
    """onnxruntime answered with a status."""


class Api:
    """The functions of `OrtApi`, by name.

    A Python integer is passed as a whole register, which suits addresses, sizes and enums alike.

    Args:
        functions: Their addresses, which the native half takes from the table.
    """

    def __init__(self, functions: Mapping[str, Address]) -> None:
        self._addresses = functions
        # They keep the GIL: most only read a field, and a graph takes many thousands of them.
        kind = ctypes.PYFUNCTYPE(c_void_p)
        self._functions = {name: kind(address) for name, address in functions.items()}

    def invoke(self, name: str, *arguments: Any) -> Any:
        """Call a function that gives no status."""
        wide = [c_void_p(each) if isinstance(each, int) else each for each in arguments]
        return self._functions[name](*wide)

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.invoke(name, *arguments):
            message = ctypes.string_at(self.invoke("GetErrorMessage", status))
            self.invoke("ReleaseStatus", status)
            raise HostError(f"onnxruntime's {name} failed: {text(message)}")

    def get(self, name: str, *arguments: Any, kind: type[Any] = c_void_p) -> Any:
        """The value that a function writes to its last argument."""
        result = kind()
        self.call(name, *arguments, byref(result))
        return result.value

    def count(self, name: str, owner: Address) -> int:
        return int(self.get(name, owner, kind=c_size_t))

    def text(self, name: str, owner: Address) -> str:
        return text(self.get(name, owner, kind=c_char_p) or b"")

    def path(self, name: str, owner: Address) -> str:
        path = self.get(name, owner, kind=_PATH) or ""
        return path if isinstance(path, str) else text(path)

    def members(self, kind: str, what: str, owner: Address) -> list[Any]:
        """The addresses that a pair such as `Node_GetNumInputs` and `Node_GetInputs` gives."""
        members = (c_void_p * self.count(f"{kind}_GetNum{what}", owner))()
        if members:
            self.call(f"{kind}_Get{what}", owner, members, len(members))
        return list(members)

    def names(self, what: str, node: Address) -> list[str]:
        """The names of a node's `"Inputs"` or `"Outputs"`."""
        return [self.text("GetValueInfoName", each) for each in self.members("Node", what, node)]

    def config_entries(self, options: Address) -> dict[str, str]:
        pairs = self.get("GetSessionOptionsConfigEntries", options)
        keys, values, count = ctypes.POINTER(c_char_p)(), ctypes.POINTER(c_char_p)(), c_size_t()
        self.invoke("GetKeyValuePairs", pairs, byref(keys), byref(values), byref(count))
        entries = {text(keys[i]): text(values[i]) for i in range(count.value)}
        self.invoke("ReleaseKeyValuePairs", pairs)
        return entries

    def log(self, logger: Address, severity: int, message: str) -> None:
        """This gives up the GIL, since the host's logging function may wait for another thread."""
        kind = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int, c_char_p, _PATH, c_int, c_char_p)
        data = message.replace("\0", "\\0").encode(errors="backslashreplace")
        log = kind(self._addresses["Logger_LogMessage"])
        file = b"epkit" if _PATH is c_char_p else "epkit"
        if status := log(logger, severity, data, file, 0, b"plugin"):
            self.invoke("ReleaseStatus", status)

    def type_of(self, value_info: Address) -> TensorType | None:
        """`None` for anything but a tensor of a known element type."""
        info = self.get("GetValueInfoTypeInfo", value_info)
        if not info or self.get("GetOnnxTypeFromTypeInfo", info, kind=c_int) != _TENSOR:
            return None
        tensor = self.get("CastTypeInfoToTensorInfo", info)
        if (dtype := _DTYPES.get(self.get("GetTensorElementType", tensor, kind=c_int))) is None:
            return None
        has_shape = ctypes.PYFUNCTYPE(c_bool, c_void_p)
        if not has_shape(self._addresses["TensorTypeAndShape_HasShape"])(tensor):
            return TensorType(dtype)
        sizes = self._sizes(tensor)
        names = (c_char_p * len(sizes))()
        if min(sizes, default=0) < 0:
            self.call("GetSymbolicDimensions", tensor, names, len(names))
        pairs = zip(sizes, names, strict=True)
        shape = tuple(size if size >= 0 else text(name or b"") or None for size, name in pairs)
        return TensorType(dtype, shape)

    def layout_of(self, value: Address) -> tuple[DataType, tuple[int, ...]]:
        tensor = self.get("GetTensorTypeAndShape", value)
        try:
            number = self.get("GetTensorElementType", tensor, kind=c_int)
            if number not in _DTYPES:
                raise HostError(f"epkit does not know onnxruntime's element type {number}")
            return _DTYPES[number], self._sizes(tensor)
        finally:
            self.invoke("ReleaseTensorTypeAndShapeInfo", tensor)

    def bytes_of(self, value: Address) -> Array:
        """A view of a numeric tensor's memory, good for as long as onnxruntime keeps the tensor."""
        size = self.count("GetTensorSizeInBytes", value)
        if not size:
            return np.empty(0, np.uint8)
        memory = (ctypes.c_char * size).from_address(self.get("GetTensorData", value))
        return np.frombuffer(memoryview(memory), np.uint8)

    def strings_of(self, value: Address, shape: Sequence[int]) -> list[bytes]:
        if not (count := math.prod(shape)):
            return []
        data = ctypes.create_string_buffer(self.count("GetStringTensorDataLength", value))
        starts = (c_size_t * count)()
        self.call("GetStringTensorContent", value, data, len(data), starts, count)
        joined, ends = data.raw, [*starts[1:], len(data)]
        return [joined[start:end] for start, end in zip(starts, ends, strict=True)]

    def fill_strings(self, value: Address, strings: Sequence[bytes]) -> None:
        for index, data in enumerate(strings):  # `FillStringTensor` would stop at a null.
            target = self.get("GetResizedStringTensorElementBuffer", value, index, len(data))
            ctypes.memmove(target, data, len(data))

    def _sizes(self, tensor: Address) -> tuple[int, ...]:
        sizes = (c_int64 * self.count("GetDimensionsCount", tensor))()
        self.call("GetDimensions", tensor, sizes, len(sizes))
        return tuple(sizes)
