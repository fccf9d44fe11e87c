"""Tensors of the types that numpy itself lacks, such as bfloat16 and int4.

onnxruntime takes and gives those only as its own values, in the form that ONNX stores them in.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epkit import sdk
from epkit_ort import _library
from epkit_ort._model import Model

_FIRST_NARROW_TYPE = sdk.DataType.BFLOAT16

Run = Callable[[Sequence[str], dict[str, Any], Any], list[Any]]


def stored_bytes(array: sdk.Array) -> memoryview:
    """The array as ONNX stores it. Unless several elements share a byte, that is no copy."""
    if sdk.DataType.of(array.dtype) >= sdk.DataType.UINT4:
        import onnx  # Slow, and few models need it to run.

        return memoryview(onnx.numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def runner(session: Any, model: Model) -> Run:
    """Like the session's `run`, for any types that the model has at its edges."""
    types = {*model.inputs.values(), *model.outputs.values()}
    if max(types) < _FIRST_NARROW_TYPE:
        run: Run = session.run
        return run
    if not types.isdisjoint((0, sdk.DataType.STRING)):
        raise sdk.CompileError(
            f"onnxruntime cannot pass {sdk.DataType(max(types))} tensors in one call with strings, "
            "sequences, maps or optionals"
        )

    def run_with_values(names: Sequence[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        values = {name: _to_value(array) for name, array in feeds.items()}
        results = session.run_with_ort_values(values, names, options)
        return [_to_array(results[position]) for position in range(len(names))]

    return run_with_values


def _to_value(array: sdk.Array) -> Any:
    runtime = _library.load()
    host = runtime.OrtDevice(runtime.OrtDevice.cpu(), runtime.OrtDevice.default_memory(), 0)
    dtype = sdk.DataType.of(array.dtype)
    value = runtime.OrtValue.ortvalue_from_shape_and_onnx_type(array.shape, int(dtype), host)
    if array.size:
        data = np.frombuffer(stored_bytes(array), np.uint8)
        ctypes.memmove(value.data_ptr(), data.ctypes.data, value.tensor_size_in_bytes())
    return value


def _to_array(value: Any) -> sdk.Array:
    import onnx  # Slow, and few models need it to run.

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return onnx.numpy_helper.to_array(tensor).copy()
