"""What each release compiled for QNN still opens."""

import pytest
from cpu_testing import assert_same
from qnn_testing import on_cpu

import epkit
from tests.released.record import FEEDS, RELEASES, source_model


@pytest.mark.filterwarnings("ignore::epkit.errors.CompileWarning")  # It may be stale.
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_compiled_file_opens(release):
    with epkit.InferenceSession(release / "qnn.epkit") as session:
        assert_same(session.run(None, FEEDS), on_cpu(source_model(), FEEDS), 0.01)
        assert "qnn" in session.last_run.providers
