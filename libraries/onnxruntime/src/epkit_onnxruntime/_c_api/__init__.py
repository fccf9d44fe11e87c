"""The Python half of `libonnxruntime`. native/c_api/python calls what is exported here."""

from epkit import OrtValue, RunOptions, get_available_providers
from epkit_onnxruntime import _profiling
from epkit_onnxruntime._c_api.logs import Environment
from epkit_onnxruntime._c_api.options import Options
from epkit_onnxruntime._c_api.sessions import Session
from epkit_onnxruntime._c_api.values import array_of_strings, join_map, pack, split_map, unpack

__all__ = [
    "Environment",
    "Options",
    "OrtValue",
    "RunOptions",
    "Session",
    "array_of_strings",
    "get_available_providers",
    "join_map",
    "pack",
    "split_map",
    "unpack",
]

_profiling.start_if_requested()
