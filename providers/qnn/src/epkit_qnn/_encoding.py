"""Tensors and operations as the native module takes them."""

from __future__ import annotations

import enum
from collections.abc import Collection

import numpy as np

from epkit_qnn import _native
from epkit_qnn._program import Operation, Parameter, Tensor, Type

_PLAIN_KINDS = {"i": 0x000, "u": 0x100, "f": 0x200, "b": 0x500}
_QUANTIZED_KINDS = {"i": 0x300, "u": 0x400}
_WIDTHS = {1: 0x08, 2: 0x16, 4: 0x32, 8: 0x64}


class Role(enum.IntEnum):
    INPUT = 0
    OUTPUT = 1
    INTERMEDIATE = 3
    CONSTANT = 4


def encode_tensor(tensor: Tensor, name: str, role: Role, known_id: int = 0) -> _native.Tensor:
    quantization = tensor.quantization
    pairs = zip(quantization.scales, quantization.zero_points, strict=True) if quantization else ()
    return _native.Tensor(
        name,
        role,
        _type_code(tensor.dtype, quantized=quantization is not None),
        tensor.shape or (1,),  # QNN has no scalars.
        [(scale, -zero_point) for scale, zero_point in pairs],
        quantization.axis if quantization else None,
        None if tensor.contents is None else np.ascontiguousarray(tensor.contents),
        known_id,
    )


class Encoder:
    """Encodes one graph, and keeps its constants alive. QNN never sees the model's own names."""

    def __init__(self, outputs: Collection[Tensor] = ()) -> None:
        self._outputs = set(outputs)
        self._tensors: dict[Tensor, _native.Tensor] = {}
        self.names: dict[Tensor, str] = {}

    def tensor(self, tensor: Tensor) -> _native.Tensor:
        if tensor not in self._tensors:
            name = self.names[tensor] = f"t{len(self._tensors)}"
            self._tensors[tensor] = encode_tensor(tensor, name, self._role(tensor))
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
