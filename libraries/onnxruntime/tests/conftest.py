import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def onnxruntime_cpp():
    """The prefix of onnxruntime's headers and C library. In CI, lacking them is a failure."""
    prefix = Path(__file__).parents[3] / "build/onnxruntime-cpp"
    if not (prefix / ".ready").exists():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("onnxruntime's headers are missing; `make onnxruntime-cpp` fetches them")
    return prefix


@pytest.fixture(scope="session")
def onnxruntime_headers(onnxruntime_cpp):
    return onnxruntime_cpp / "include/onnxruntime/core/session"
