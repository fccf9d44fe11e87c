import contextlib

import pytest

from core.tests.support import registered


@pytest.fixture
def register():
    """`register(name, provider)` gives the provider back, registered until the test ends."""
    with contextlib.ExitStack() as cleanup:

        def add(name, provider):
            cleanup.enter_context(registered(**{name: provider}))
            return provider

        yield add


@pytest.fixture(autouse=True)
def _no_override(monkeypatch):
    monkeypatch.delenv("EPKIT_PROVIDERS", raising=False)
