"""The edges of what operators mean."""

import pytest

from tests import meanings

REFUSED = ("with indices", "Roi", "scales:", "QAttention", "QLinearAveragePool")


@pytest.mark.parametrize("case", meanings.CASES, ids=str)
def test_right_or_refused(case):
    meanings.check(case, "cuda", static=False, refused=REFUSED, tolerance=2e-5)
