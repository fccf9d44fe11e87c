"""Where the native libraries are."""

from __future__ import annotations

import importlib.metadata
import os


def installed(relative_path: str) -> str:
    """A built file of this package. An editable install keeps those apart from the sources."""
    distribution = importlib.metadata.distribution("epkit-onnxruntime")
    return os.path.abspath(str(distribution.locate_file(f"epkit_onnxruntime/{relative_path}")))
