import pytest

import epkit
from libraries.toolkit.tests.decompositions.support import Stepwise


@pytest.fixture
def register():
    names = []

    def add(name, provider):
        epkit.register_provider(name, provider)
        names.append(name)

    yield add
    for name in names:
        epkit.unregister_provider(name)


@pytest.fixture(autouse=True)
def stepwise(register):
    register("stepwise", Stepwise())
