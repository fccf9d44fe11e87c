"""The real onnxruntime, where it is installed beneath the stand-in."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_EXTENSION = "onnxruntime.capi.onnxruntime_pybind11_state"


def folder() -> str | None:
    """The real package's folder. No stand-in has the subpackage by which it is known."""
    candidates = (os.path.abspath(os.path.join(entry, "onnxruntime")) for entry in sys.path)
    return next((each for each in candidates if os.path.isdir(f"{each}/quantization")), None)


def not_installed(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"{name} is part of the real onnxruntime, which is not installed. epkit stands in for "
        "onnxruntime here, and has only its runtime. Remedy: `pip install onnxruntime`; the "
        "sessions stay on epkit.",
        name="onnxruntime",
    )


@functools.cache
def extension() -> ModuleType:
    """The real extension module, which has the quantizers' routines for packing weights."""
    real = folder()
    spec = real and importlib.machinery.PathFinder.find_spec(_EXTENSION, [f"{real}/capi"])
    if not spec or spec.loader is None:
        raise not_installed("The packing of low-bit weights")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    ours = importlib.import_module(_EXTENSION)
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        sys.modules[_EXTENSION] = ours  # The extensions of older releases put themselves there.
    return module
