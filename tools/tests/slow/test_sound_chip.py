"""The chip that bugs are planted in fails no case of the default run while it has none."""

import pytest

from epkit_tools.conformance import Outcome
from tools.tests.planted.chip import Chip
from tools.tests.planted.examining import default_cases, outcomes_of


@pytest.mark.parametrize(
    "fields", [{}, {"claims_groups": True, "on_device": True, "concurrent": False}], ids=str
)
def test_the_sound_chip_fails_nothing(fields):
    outcomes = outcomes_of(Chip(**fields), default_cases())
    allowed = (Outcome.PASSED, Outcome.DECLINED)
    assert {name: found for name, found in outcomes.items() if found[0] not in allowed} == {}
    assert sum(outcome is Outcome.PASSED for outcome, _ in outcomes.values()) > 600
