"""Without onnxruntime these tests are skipped, but in CI that is a failure."""

import importlib
import os

import pytest


@pytest.fixture(scope="session")
def require():
    def load(name):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        in_ci = os.environ.get("CI") == "true"
        return importlib.import_module(name) if in_ci else pytest.importorskip(name)

    return load


@pytest.fixture(autouse=True)
def onnxruntime(require):
    return require("onnxruntime")
