"""Putting epkit's `libonnxruntime` under a native program that cannot be linked again."""

from __future__ import annotations

import ctypes
import os
import re
import sys

from epkit.errors import InvalidOption
from epkit_onnxruntime._libraries import installed

_NAMES = ("libonnxruntime.so.1", "libonnxruntime.so")


def environment() -> dict[str, str]:
    """See `epkit.compat.native_environment`."""
    libraries = [installed(f"lib/{name}") for name in _NAMES]
    _check_libpython(libraries[0])
    if re.search("[ :]", libraries[0]):
        raise InvalidOption(
            f"LD_PRELOAD cannot hold the space or ':' in {libraries[0]}. Remedy: install epkit "
            "in another folder."
        )
    # Programs find their own copy by RPATH, which only preloading overrides. What the user preloads
    # stays first, as a sanitizer's runtime must.
    return {
        "LD_PRELOAD": ":".join(filter(None, [os.environ.get("LD_PRELOAD"), *libraries])),
        "EPKIT_PYTHON": sys.executable,
        "ORT_DYLIB_PATH": libraries[0],  # Rust's `ort` loads this, if it is built to.
    }


def _check_libpython(library: str) -> None:
    try:
        check = ctypes.CDLL(library).EpkitCheckLibpython
    except OSError as error:
        raise InvalidOption(f"{error}. Remedy: install epkit-onnxruntime again.") from None
    check.restype = ctypes.c_char_p
    if problem := check(os.fsencode(sys.executable)):
        raise InvalidOption(os.fsdecode(problem))
