"""Sharing device memory with other libraries.

A DLPack capsule needs a destructor written in C. So we let numpy make the capsule, for an array
that has the device's address and is never read, and then correct the device in the capsule.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import DataType, InvalidInput

CUDA = 2
"""DLPack's number for the kind of device."""

_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_BFLOAT = 4  # numpy has no such kind.
_VERSIONED_HEADER_BYTES = 32

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_kind", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Region(NamedTuple):
    """A dense tensor in device memory, which lasts as long as `owner`."""

    address: int
    dtype: DataType
    shape: tuple[int, ...]
    owner: object


class _Disguise:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.__array_interface__ = {
            "version": 3,
            "shape": region.shape,
            "typestr": "<u2" if region.dtype is DataType.BFLOAT16 else region.dtype.numpy.str,
            # numpy refuses a null address, even for an empty array.
            "data": (region.address or 1, False),
        }


def to_capsule(region: Region, ordinal: int, max_version: tuple[int, int] | None) -> Any:
    array = np.asarray(_Disguise(region))
    if max_version is not None and max_version[0] >= 1:
        capsule = array.__dlpack__(max_version=max_version)
        address = _capsule_pointer(capsule, b"dltensor_versioned") + _VERSIONED_HEADER_BYTES
    else:
        capsule = array.__dlpack__()
        address = _capsule_pointer(capsule, b"dltensor")
    tensor = _DLTensor.from_address(address)
    tensor.data, tensor.device_kind, tensor.device_index = region.address, CUDA, ordinal
    if region.dtype is DataType.BFLOAT16:
        tensor.kind = _BFLOAT
    return capsule


def _type_of(tensor: _DLTensor) -> DataType:
    if (tensor.kind, tensor.bits, tensor.lanes) == (_BFLOAT, 16, 1):
        return DataType.BFLOAT16
    if tensor.kind not in _KINDS or tensor.lanes != 1 or tensor.bits not in (8, 16, 32, 64):
        raise InvalidInput(f"DLPack type {tensor.kind} of {tensor.bits} bits is not supported")
    return DataType.of(np.dtype(f"{_KINDS[tensor.kind]}{tensor.bits // 8}"))


def from_capsule(capsule: object) -> Region:
    """The capsule stays marked as unused, so that its own destructor releases the memory."""
    try:
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise InvalidInput("__dlpack__ did not give an unused DLPack capsule") from None
    dtype = _type_of(tensor)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.rank))
    expected = 1
    for axis in reversed(range(tensor.rank) if tensor.strides and 0 not in shape else ()):
        if shape[axis] != 1 and tensor.strides[axis] != expected:
            raise InvalidInput("a tensor on the GPU must be contiguous")
        expected *= shape[axis]
    return Region((tensor.data or 0) + tensor.byte_offset, dtype, shape, capsule)
