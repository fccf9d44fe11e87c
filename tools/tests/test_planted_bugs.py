"""The kit reports each planted bug, and passes the same chip without it.

`make planted-bugs` repeats these tests, to show that no report is a matter of luck.
"""

import pytest

from epkit_tools.conformance import Outcome, _interleaving, _rules
from tools.tests.planted.bugs import BUGS, THREADS, SharesScratchUnderALock
from tools.tests.planted.chip import Chip
from tools.tests.planted.examining import outcomes_of

PLANTED = [(bug.chip, bug.case, fields) for bug in BUGS for fields in bug.variants]
VARIANTS = list({repr(fields): fields for _, _, fields in PLANTED}.values())


def title(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={setting}" for name, setting in value.items()) or "plain"
    return getattr(value, "__name__", value)


@pytest.mark.parametrize(("chip", "case", "fields"), PLANTED, ids=title)
def test_the_bug_is_reported(chip, case, fields, monkeypatch):
    monkeypatch.setattr(_rules, "_racing_runs", lambda *_: None)  # It leaves the order to luck.
    outcome, detail = outcomes_of(chip(**fields), [case])[case]
    # A crash could be a slip in planting the bug, unless the same case passes on one thread.
    assert outcome is Outcome.WRONG or (outcome, case) == (Outcome.CRASHED, THREADS), detail


@pytest.mark.parametrize("fields", VARIANTS, ids=title)
def test_the_sound_chip_passes_the_same_cases(fields):
    names = {case for _, case, own in PLANTED if own == fields}
    assert outcomes_of(Chip(**fields), names) == dict.fromkeys(names, (Outcome.PASSED, ""))


def test_state_that_a_lock_guards_is_no_bug(monkeypatch):
    monkeypatch.setattr(_interleaving, "_PATIENCE", 0.1)
    assert outcomes_of(SharesScratchUnderALock(), [THREADS]) == {THREADS: (Outcome.PASSED, "")}
