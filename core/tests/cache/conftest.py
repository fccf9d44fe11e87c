import pytest

from core.tests.cache.providers import Storing
from core.tests.support import registered


@pytest.fixture
def chip(monkeypatch):
    """A provider that offers bytes, registered as `chip`."""
    monkeypatch.delenv("EPKIT_PROVIDERS", raising=False)
    provider = Storing()
    with registered(chip=provider):
        yield provider
