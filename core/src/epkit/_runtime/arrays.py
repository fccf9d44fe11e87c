"""Turning anything array-like into the kind of array that executables are promised."""

from __future__ import annotations

from typing import Any

import numpy as np

from epkit.errors import InvalidInput, OutOfMemory
from epkit.sdk import Array, DataType
from epkit_graph.support.interruptions import reraise_interruption

DLPACK_HOST = 1
_DLPACK_HOST_KINDS = (DLPACK_HOST, 3, 11)  # Plain, and pinned by CUDA or ROCm.


def is_foreign_device_tensor(value: Any) -> bool:
    if not hasattr(value, "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] not in _DLPACK_HOST_KINDS
    except Exception as error:
        reraise_interruption()
        raise InvalidInput(f"cannot tell where the {type(value).__name__} lives: {error}") from None


def to_array(value: Any, dtype: DataType | None = None) -> Array:
    """An aligned, C-contiguous array in native byte order, with strings as `str` objects.

    Lists and Python's scalars have no type of their own and become `dtype`, if they fit in it.
    """
    try:
        if isinstance(value, list | tuple | int | float | complex | str | bytes):
            array = _from_python(value, dtype)
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            array = np.from_dlpack(value)
        else:
            array = np.asarray(value)
        if array.dtype.kind in "OUST":
            return _as_strings(array, dtype)
        DataType.of(array.dtype.newbyteorder("="))
        if array.dtype.isnative and array.flags.c_contiguous and array.flags.aligned:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")
    except InvalidInput:
        raise
    except KeyError as error:
        raise InvalidInput(f"ONNX has no element type {error}") from None
    except MemoryError as error:
        raise OutOfMemory(f"a contiguous copy of the tensor does not fit: {error}") from None
    except Exception as error:  # Any library's `__array__` may have been called.
        reraise_interruption()
        raise InvalidInput(f"cannot make a tensor of the {type(value).__name__}: {error}") from None


def _from_python(value: Any, dtype: DataType | None) -> Array:
    if dtype == DataType.STRING:
        return np.array(value, dtype=object)
    array = np.array(value)
    if dtype is None or array.dtype == dtype.numpy or array.dtype.kind in "OUS":
        return array
    is_discrete = dtype == DataType.BOOL or "INT" in dtype.name
    if array.dtype.kind == "c" and dtype.numpy.kind != "c":
        raise InvalidInput(f"expected {dtype.numpy}, and got complex numbers")
    with np.errstate(all="ignore"):
        # Convert the original, since numpy takes a mix of small and huge integers for floats.
        converted = (
            np.array(value, dtype.numpy) if dtype.numpy.kind in "iu" else array.astype(dtype.numpy)
        )
        if is_discrete and not np.array_equal(converted.astype(array.dtype), array):
            raise InvalidInput(f"the numbers do not all fit in {dtype.numpy}")
    return converted


def _as_strings(array: Array, wanted: DataType | None) -> Array:
    strings = np.empty(array.shape, object)
    flat = strings.reshape(-1)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            expected = "text" if wanted in (None, DataType.STRING) else f"{wanted} values"
            raise InvalidInput(f"expected {expected}, and got {type(item).__name__} objects")
        flat[index] = item.decode() if isinstance(item, bytes) else str(item)
    return strings
