"""The edges of what operators mean."""

import pytest
from qnn_testing import SIMULATOR

from tests import meanings

BEYOND_HTP = ("NaN", "row of lowest floats")
REFUSED = (
    *("com.microsoft.Q", "statistics", "with indices", "no window:", "scales:", "OneHot"),
    *("VALID with ceil_mode", "ConvTranspose"),
)
CASES = [case for case in meanings.CASES if not case.topic.startswith(BEYOND_HTP)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_right_or_refused(case):
    meanings.check(case, SIMULATOR, static=True, refused=REFUSED, tolerance=2e-2)
