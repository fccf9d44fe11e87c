"""Tensors and operations as the native module takes them."""

from __future__ import annotations

import enum
from collections.abc import Collection

import numpy as np

from epkit.sdk import Array
from epkit_qnn import _native
from epkit_qnn._floats import BFLOAT16, Floats
from epkit_qnn._program import FLOAT, Operation, Parameter, Tensor, Type

_PLAIN_KINDS = {"i": 0x000, "u": 0x100, "f": 0x200, "b": 0x500}
_QUANTIZED_KINDS = {"i": 0x300, "u": 0x400}
_WIDTHS = {1: 0x08, 2: 0x16, 4: 0x32, 8: 0x64}
_BFLOAT16 = 0x226


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERMEDIATE = 3
    CONSTANT = 4


def encode_tensor(
    tensor: Tensor, floats: Floats | None, name: str, role: Role, known_id: int = 0
) -> _native.Tensor:
    quantization = _encode_quantization(tensor)
    is_bfloat16 = floats is BFLOAT16 and tensor.dtype == FLOAT
    return _native.Tensor(
        name,
        role,
        _BFLOAT16 if is_bfloat16 else _type_code(tensor.dtype, quantized=quantization is not None),
        tensor.shape or (1,),  # QNN has no scalars.
        quantization,
        None if tensor.contents is None else as_buffer(tensor.contents, floats),
        known_id,
    )


def as_buffer(array: Array, floats: Floats | None) -> Array:
    """The array as QNN reads it. HTP itself converts float32 to float16, but not to bfloat16."""
    if floats is BFLOAT16 and array.dtype == FLOAT:
        array = array.astype(BFLOAT16.dtype.numpy).view(np.uint16)
    return np.ascontiguousarray(array)


def _encode_quantization(tensor: Tensor) -> _native.Quantization | None:
    if blocks := tensor.blocks:
        return _native.Quantization.of_blocks(blocks.shape, blocks.scales_and_offsets, blocks.bits)
    if given := tensor.quantization:
        offsets = [-zero_point for zero_point in given.zero_points]
        return _native.Quantization(given.scales, offsets, given.axis, given.bits)
    return None


class Encoder:
    """Encodes one graph, and keeps its constants alive. QNN never sees the model's own names."""

    def __init__(self, floats: Floats | None, outputs: Collection[Tensor] = ()) -> None:
        self._floats = floats
        self._outputs = set(outputs)
        self._tensors: dict[Tensor, _native.Tensor] = {}
        self.names: dict[Tensor, str] = {}

    def tensor(self, tensor: Tensor) -> _native.Tensor:
        if tensor not in self._tensors:
            name = self.names[tensor] = f"t{len(self._tensors)}"
            self._tensors[tensor] = encode_tensor(tensor, self._floats, name, self._role(tensor))
        return self._tensors[tensor]

    def operation(self, operation: Operation, name: str) -> _native.Operation:
        scalars, arrays = [], []
        for key, parameter in operation.parameters.items():
            array = _as_array(parameter)
            if array.ndim:
                arrays.append((key, self.tensor(Tensor(array.shape, array.dtype, contents=array))))
            else:
                bits = int.from_bytes(array.tobytes(), "little")
                scalars.append((key, _type_code(array.dtype), bits))
        inputs = [self.tensor(tensor) for tensor in operation.inputs]
        outputs = [self.tensor(tensor) for tensor in operation.outputs]
        return _native.Operation(name, operation.type, inputs, outputs, scalars, arrays)

    def _role(self, tensor: Tensor) -> Role:
        if tensor.contents is not None:
            return Role.CONSTANT
        if tensor.producer is None:
            return Role.INPUT
        return Role.OUTPUT if tensor in self._outputs else Role.INTERMEDIATE


def _type_code(dtype: Type, *, quantized: bool = False) -> int:
    return (_QUANTIZED_KINDS if quantized else _PLAIN_KINDS)[dtype.kind] | _WIDTHS[dtype.itemsize]


def _as_array(parameter: Parameter) -> np.ndarray[tuple[int, ...], Type]:
    if isinstance(parameter, bool | np.int32 | np.ndarray):
        return np.asarray(parameter)
    return np.array(parameter, np.float32 if isinstance(parameter, float) else np.uint32)
