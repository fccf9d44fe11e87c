"""Putting epkit's `libonnxruntime` under a native program that cannot be linked again."""

from __future__ import annotations

import ctypes
import os
import sys

from epkit.errors import InvalidOption
from epkit_onnxruntime import get_c_library_path
from epkit_platform import programs


def environment() -> dict[str, str]:
    """See `epkit.compat.native_environment`."""
    library = get_c_library_path()
    _check_libpython(library)
    try:
        preloading = programs.preloading(library)
    except ValueError as error:
        raise InvalidOption(f"{error}. Remedy: install epkit in another folder.") from None
    # Rust's `ort` loads the last, if it is built to.
    return {**preloading, "EPKIT_PYTHON": sys.executable, "ORT_DYLIB_PATH": library}


def _check_libpython(library: str) -> None:
    try:
        check = ctypes.CDLL(library).EpkitCheckLibpython
    except OSError as error:
        raise InvalidOption(f"{error}. Remedy: install epkit-onnxruntime again.") from None
    check.restype = ctypes.c_char_p
    if problem := check(os.fsencode(sys.executable)):
        raise InvalidOption(os.fsdecode(problem))
