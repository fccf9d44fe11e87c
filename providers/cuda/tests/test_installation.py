import importlib.util
import os

import pytest


def test_the_vendor_packages_are_installed():
    missing = [name for name in ("epkit_cuda", "cuda") if not importlib.util.find_spec(name)]
    if missing and os.environ.get("CI") != "true":
        pytest.skip("the CUDA provider's tests need `make cuda` first")
    assert not missing
