"""onnxruntime's exceptions as epkit's. Most faults are a `Fail`, so the text must tell."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from epkit import sdk

if TYPE_CHECKING:
    from epkit_ort._assignment import Assignment

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Non-zero status code returned while running \S+ node\. Name:'.*?' Status Message: "
    # A place in the source, and the signature of the C++ function there. MSVC gives only its name.
    r"|\S+\.(?:cc|cpp|cu|h):\d+ "
    r"(?:[^()\n]*[^()\s]\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? )?"
)
_NODE = re.compile(r"node\. Name:'(.*?)' Status Message")
_NO_MEMORY = re.compile(r"Failed to allocate memory|bad_alloc|out of memory", re.IGNORECASE)
_DRIVER_FAILURE = re.compile(r"(CUDA|CUDNN|CUBLAS|HIP|MIOPEN) (failure|error)|[Dd]evice (is )?lost")


def cause_of(error: Exception) -> str:
    """The message, without status codes and places in onnxruntime's source."""
    return " ".join(_NOISE.sub("", str(error)).split())


def opening_error(error: Exception) -> sdk.Error:
    return _fault_of_machine(error, None) or sdk.CompileError(cause_of(error))


def running_error(error: Exception, assignment: Assignment) -> sdk.Error:
    match = _NODE.search(str(error))
    kernel = match[1] if match else ""
    node = assignment.node_of(kernel)
    if fault := _fault_of_machine(error, node):
        return fault
    if kernel and assignment.is_compiled(kernel) and type(error).__name__ != "InvalidArgument":
        return sdk.DeviceError(cause_of(error))
    return sdk.InvalidInput(cause_of(error), node=node)


def _fault_of_machine(error: Exception, node: str | None) -> sdk.Error | None:
    kind, cause = type(error).__name__, cause_of(error)
    if isinstance(error, MemoryError) or _NO_MEMORY.search(cause):
        return sdk.OutOfMemory(cause, node=node)
    if kind == "DeviceReset":
        return sdk.DeviceLost(cause, node=node)
    if kind in ("EPFail", "EngineError") or _DRIVER_FAILURE.search(cause):
        return sdk.DeviceError(cause, node=node)
    return None
