import importlib.util
import os
from pathlib import Path

import pytest

_REQUIRED = os.environ.get("CI") == "true"
_BUILT = importlib.util.find_spec("epkit_vitisai") and importlib.util.find_spec(
    "epkit_vitisai._native"
)


class _Skipped(pytest.Module):
    def collect(self):
        _lacking("the Vitis AI provider is not built with AMD's libraries")


def _lacking(what):
    if _REQUIRED:
        pytest.fail(what, pytrace=False)
    pytest.skip(what, allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return None if _BUILT else _Skipped.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def amd_data():
    """The folder with AMD's sample xmodel, golden values and a model that Quark quantized."""
    folder = os.environ.get("EPKIT_VITISAI_DATA")
    if not folder or not Path(folder, "dpu_golden.json").is_file():
        _lacking("EPKIT_VITISAI_DATA does not name the folder of golden values")
    return Path(folder).resolve()
