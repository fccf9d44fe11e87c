"""What each release compiled for Vitis AI still opens."""

import pytest

import epkit
from epkit_vitisai._backend import Backend
from providers.vitisai.tests import qdq
from tests.released.record import FEEDS, RELEASES, dpu_model


@pytest.mark.filterwarnings("ignore::epkit.errors.CompileWarning")  # It may be stale.
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_compiled_file_opens(release, monkeypatch):
    monkeypatch.delattr(Backend, "compile")  # A board has no compiler.
    with epkit.InferenceSession(release / "vitisai.epkit") as session:
        qdq.assert_as_on_a_dpu(session, dpu_model(), FEEDS)
