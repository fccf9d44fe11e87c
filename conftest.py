"""Keeps every test, and each process that it starts, out of the user's cache and `epkit ps`."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import pytest

_ROOT = pytest.StashKey[Path]()
_numbers = itertools.count()


def pytest_configure(config):
    """Sessions are also opened during collection, and by fixtures that outlive a test."""
    root = config.stash[_ROOT] = Path(tempfile.mkdtemp(prefix="epkit-test-cache-"))
    config.add_cleanup(lambda: shutil.rmtree(root, ignore_errors=True))
    os.environ["EPKIT_CACHE_DIR"] = str(root / "shared")
    # Once for the process, whose one channel stays where it is while any session lives.
    os.environ["EPKIT_DIAGNOSTICS_DIR"] = str(root / "sockets")
    os.environ.pop("EPKIT_CACHE_SIZE", None)


@pytest.fixture(autouse=True)
def cache_dir(pytestconfig):
    """The test's own `EPKIT_CACHE_DIR`, which does not exist yet."""
    folder = pytestconfig.stash[_ROOT] / str(next(_numbers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPKIT_CACHE_DIR", str(folder))
        yield folder
    shutil.rmtree(folder, ignore_errors=True)
