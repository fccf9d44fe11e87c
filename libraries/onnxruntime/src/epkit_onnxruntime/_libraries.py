"""Where the native libraries are."""

from __future__ import annotations

import os

import epkit_onnxruntime


def installed(relative_path: str) -> str:
    """A built file of this package. An editable install keeps those apart from the sources."""
    folders = epkit_onnxruntime.__path__
    built = next((each for each in folders if os.path.isdir(f"{each}/lib")), folders[0])
    return os.path.abspath(os.path.join(built, relative_path))
