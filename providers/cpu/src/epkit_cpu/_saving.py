"""A program as bytes, and back. Loading packs nothing and copies no weights.

    header   magic with the format's version, the native module's build, the index's length
    index    JSON: the arrays' types, shapes and offsets, and the steps
    arrays   each at a multiple of 64 bytes

The bytes must be trusted like code. Core's checksums detect accidental damage, but kernels do not
check that packed weights are consistent with their step.
"""

from __future__ import annotations

import json
import math
import struct
from typing import Any

import numpy as np

from epkit.sdk import (
    Array,
    CompileError,
    DataType,
    Error,
    OutOfMemory,
    TensorType,
    Value,
)
from epkit_cpu import _native
from epkit_cpu._python_steps import PythonStep
from epkit_cpu._recipe import Operand, Recipe, add_step

_MAGIC = b"EPKCPU\x00\x01"
_HEADER = struct.Struct("<8s96sQ")
_ALIGNMENT = 64
_MAX_OPERANDS = 1 << 20
"""The limit on a program's inputs and a step's outputs, since memory is allocated for each."""


def save(recipe: Recipe, target: str) -> list[Any]:
    """The buffers whose concatenation `load` takes. `target` names the build and the processor."""
    encoder = _Encoder()
    program = encoder.program(recipe)
    described = {"arrays": encoder.arrays, "program": program}
    index = json.dumps(described, separators=(",", ":"), default=_text).encode()
    head = _HEADER.pack(_MAGIC, target.encode(), len(index)) + index
    return [head, bytes(-len(head) % _ALIGNMENT), *encoder.buffers]


def load(data: memoryview, target: str) -> _native.Program:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise CompileError("they are not a program of this version of the provider")
    _, made_for, length = _HEADER.unpack_from(data)
    if made_for.rstrip(b"\0") != target.encode():
        raise CompileError("they were packed by another build, or for another instruction set")
    end = _HEADER.size + length
    try:
        index = json.loads(bytes(data[_HEADER.size : end]))
        storage = np.frombuffer(data, np.uint8)[end + -end % _ALIGNMENT :]
        arrays = [_array(storage, *each) for each in index["arrays"]]
        return _Decoder(arrays).program(index["program"], nested=False)
    except OutOfMemory:
        raise
    except (Error, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CompileError(f"they are damaged ({type(error).__name__}: {error})") from error


def _text(item: object) -> str:
    """Kernels take text as `bytes` or as `str` alike."""
    if isinstance(item, bytes):
        return item.decode(errors="surrogateescape")
    raise CompileError(f"an attribute of type {type(item).__name__} cannot be saved")


class _Encoder:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.buffers: list[Any] = []
        self._size = 0
        self._numbers: dict[Value, int] = {}
        self._numbers_by_id: dict[int, int] = {}

    def program(self, recipe: Recipe) -> list[Any]:
        steps = [
            [
                step.kernel,
                self._attributes(step.attributes),
                list(map(self._operand, step.inputs)),
                step.output_count,
                step.nodes,
                list(map(self._packed, step.packed)),
            ]
            for step in recipe.steps
        ]
        return [recipe.input_count, steps, list(map(self._operand, recipe.outputs))]

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {name: self._attribute(each) for name, each in attributes.items()}

    def _attribute(self, attribute: object) -> object:
        if isinstance(attribute, Recipe):
            return {"program": self.program(attribute)}
        if isinstance(attribute, np.ndarray):
            return {"array": self._array(attribute)}
        if isinstance(attribute, PythonStep):
            return {"python": attribute}
        return attribute

    def _operand(self, operand: Operand) -> object:
        if isinstance(operand, TensorType):
            return {"replaced": [operand.dtype, operand.shape]}
        if isinstance(operand, Value):
            if operand not in self._numbers:
                self._numbers[operand] = self._array(np.asarray(operand.constant))
            return {"array": self._numbers[operand]}
        return operand

    def _packed(self, array: Array) -> int:
        """Steps can share what one of them packed."""
        if id(array) not in self._numbers_by_id:
            self._numbers_by_id[id(array)] = self._array(array)
        return self._numbers_by_id[id(array)]

    def _array(self, array: Array) -> int:
        dtype = DataType.of(array.dtype)
        if dtype is DataType.STRING:
            self.arrays.append([dtype, array.shape, array.reshape(-1).tolist()])
        else:
            self.arrays.append([dtype, array.shape, self._size])
            padding = bytes(-array.nbytes % _ALIGNMENT)
            self.buffers += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding]
            self._size += array.nbytes + len(padding)
        return len(self.arrays) - 1


def _array(storage: Array, code: int, shape: list[int], where: Any) -> Array:
    if code == DataType.STRING:
        return np.array(where, object).reshape(shape)
    if not 0 <= where <= storage.size:  # numpy's own check can overflow.
        raise ValueError(f"an array starts at byte {where} of {storage.size}")
    return np.ndarray(shape, DataType(code).numpy, storage, where)


def _bounded(count: int) -> int:
    if not 0 <= count <= _MAX_OPERANDS:
        raise ValueError(f"{count} operands")
    return count


class _Decoder:
    def __init__(self, arrays: list[Array]) -> None:
        self._arrays = arrays
        self._zeros = np.zeros(0, np.uint8)

    def program(self, described: list[Any], *, nested: bool) -> _native.Program:
        input_count, steps, outputs = described
        program = _native.Program(_bounded(input_count))
        for kernel, attributes, inputs, output_count, nodes, packed in steps:
            add_step(
                program,
                kernel,
                {name: self._resolve(each) for name, each in dict(attributes).items()},
                list(map(self._resolve, inputs)),
                _bounded(output_count),
                tuple(map(str, nodes)),
                [self._arrays[number] for number in packed],
            )
        program.finish(list(map(self._resolve, outputs)), nested)
        return program

    def _resolve(self, item: Any) -> Any:
        if type(item) is not dict:
            return item
        if "array" in item:
            return self._arrays[item["array"]]
        if "replaced" in item:
            return self._stand_in(*item["replaced"])
        if "program" in item:
            return self.program(item["program"], nested=True)
        return PythonStep(*item["python"])

    def _stand_in(self, code: int, shape: list[int]) -> Array:
        """Zeros in place of a weight that was saved in packed form.

        Kernels read only its type and shape, so the system never allocates its pages.
        """
        dtype = DataType(code).numpy
        size = math.prod(shape) * dtype.itemsize
        if size > self._zeros.size:
            self._zeros = np.zeros(size, np.uint8)
        return np.ndarray(shape, dtype, self._zeros)
