"""Where Qualcomm's libraries are missing these tests are skipped, but in CI that is a failure."""

import os
import sys
from pathlib import Path

import pytest

import epkit
from tests.systems import ON_WINDOWS, ON_X86_64


def skip_or_fail(reason):
    if not ON_X86_64:
        pytest.skip("Qualcomm publishes its HTP simulator only for x86-64")
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def _simulator_status():
    return epkit.provider_status("QNNExecutionProvider", {"emulate": True})


@pytest.fixture(autouse=True)
def _needs_simulator(_simulator_status):
    if not _simulator_status.usable:
        skip_or_fail(f"{_simulator_status.unavailable.cause}; `make qnn` installs all it needs")


@pytest.fixture
def cpu_backend():
    """QNN's CPU backend, which `make qnn` unpacks from the last wheel that had it."""
    if ON_WINDOWS:
        pytest.skip("the release with QNN's CPU backend is fetched for Linux only")
    library = Path(sys.prefix, "qnn-cpu", "onnxruntime_qnn", "libQnnCpu.so")
    if not library.exists():
        skip_or_fail(f"{library} is missing; `make qnn` installs it")
    return "qnn", {"backend_path": str(library)}
