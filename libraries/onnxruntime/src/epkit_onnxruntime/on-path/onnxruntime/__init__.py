"""This is epkit, standing in for onnxruntime at the request of `epkit.compat.install()`."""

import importlib
import os

import epkit
from epkit._api import optimized_file as _optimized_file
from epkit_onnxruntime import _profiling, _real

__version__ = "1.32.0"
"""The version of onnxruntime whose API epkit follows."""

__all__ = [*(name for name in epkit.__all__ if name != "__version__"), "capi"]
SessionIOBinding = epkit.IOBinding

# The subpackages that we lack are pure Python. They import `onnxruntime`, and so run on epkit.
if _folder := _real.folder():
    __path__.append(_folder)
    _optimized_file.simplify = _real.simplify
else:
    __path__.append(os.path.join(os.path.dirname(_real.__file__), "not-installed"))


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"epkit {epkit.__version__}, standing in for onnxruntime {__version__}"


def __getattr__(name: str) -> object:
    if name == "capi":
        return importlib.import_module("onnxruntime.capi")
    if name in __all__:
        return getattr(epkit, name)
    raise AttributeError(f"onnxruntime.{name} is not offered by epkit, which stands in for it here")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_profiling.start_if_requested()
