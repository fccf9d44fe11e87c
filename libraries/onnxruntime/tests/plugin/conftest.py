"""These tests run in whichever onnxruntime Python finds. In CI, finding none is a failure."""

import contextlib
import os

import pytest

import epkit_onnxruntime
from benchmarks.plugin_hosts import CHost, real_onnxruntime
from core.tests.support import registered


@pytest.fixture(scope="session", autouse=True)
def onnxruntime():
    try:
        return real_onnxruntime()
    except ModuleNotFoundError:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip("onnxruntime is not installed")


@pytest.fixture
def plug(onnxruntime):
    """Registers the plugin for a test: for installed providers by name, and others by keyword."""
    with contextlib.ExitStack() as cleanup:

        def register(*names, **providers):
            cleanup.enter_context(registered(**providers))
            for name in (*names, *providers):
                path = epkit_onnxruntime.get_library_path()
                onnxruntime.register_execution_provider_library(name, path)
                cleanup.callback(onnxruntime.unregister_execution_provider_library, name)

        yield register


@pytest.fixture
def read_log(capfd):
    """Gives what has been logged since the last call. On Windows onnxruntime writes UTF-16."""
    return lambda: capfd.readouterr().err.replace("\0", "")


@pytest.fixture(scope="session")
def c_host(onnxruntime_cpp, tmp_path_factory):
    return CHost(tmp_path_factory.mktemp("host"))
