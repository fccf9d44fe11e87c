from pathlib import Path

import pytest

import epkit_numpy


@pytest.mark.epkit_provider("numpy", operators=list(epkit_numpy.KERNELS))
def test_operators(conformance):
    conformance()


@pytest.mark.epkit_provider("numpy", names=["contract_*", "model_*"])
def test_contract_and_models(conformance):
    conformance()


def test_it_stays_short():
    assert len(Path(epkit_numpy.__file__).read_text().splitlines()) <= 50
