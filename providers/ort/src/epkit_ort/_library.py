"""Finding and loading the real onnxruntime.

Only its extension module is loaded, and it stays out of `sys.modules`. Under `epkit exec` the name
`onnxruntime` belongs to the stand-in, and elsewhere a program may yet want to install that.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import threading
from typing import TYPE_CHECKING, Any

from epkit import sdk

if TYPE_CHECKING:
    from importlib.abc import Loader

_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_EXTENSIONS = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
_INSTALL = "pip install onnxruntime, or the build of it that the accelerator's vendor gives"

_lock = threading.Lock()


def load() -> Any:
    """onnxruntime's extension module. Raises `ImportError` or `OSError`."""
    with _lock:
        return _load()


def unavailable() -> sdk.Unavailable | None:
    try:
        runtime = load()
    except (ImportError, OSError) as error:
        sdk.reraise_interruption()
        return sdk.Unavailable(f"onnxruntime cannot be loaded: {error}", _INSTALL)
    if not hasattr(runtime.InferenceSession, "get_provider_graph_assignment_info"):
        cause = "this onnxruntime is too old to say where it runs each node"
        return sdk.Unavailable(cause, "upgrade it to 1.24 or later")
    return None


@functools.cache
def _load() -> Any:
    for entry in sys.path:
        folder = os.path.join(entry, "onnxruntime", "capi")
        spec = importlib.machinery.FileFinder(folder, _EXTENSIONS).find_spec(_MODULE)
        if spec is not None and spec.loader is not None:
            os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
            # Builds for accelerators load their vendor's libraries here.
            if os.path.exists(preload := os.path.join(folder, "_ld_preload.py")):
                runpy.run_path(preload)
            return _execute(spec, spec.loader)
    raise ModuleNotFoundError("it is not installed")


def _execute(spec: importlib.machinery.ModuleSpec, loader: Loader) -> Any:
    imported = sys.modules.get(_MODULE)
    if getattr(imported, "__file__", None) == spec.origin:
        return imported
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    finally:  # The extensions of older releases enter themselves there.
        sys.modules.pop(_MODULE, None)
        if imported is not None:
            sys.modules[_MODULE] = imported
    return module
