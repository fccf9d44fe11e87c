"""A sample of `make fuzz-parsers`."""

import re
import sys

import pytest

from tests.fuzz.parsers.__main__ import TARGETS
from tests.processes.children import python


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_parser_takes_damaged_input_or_raises_our_error():
    tallies = python("-m", "tests.fuzz.parsers", "--count", 60).splitlines()
    assert [tally.partition(":")[0] for tally in tallies] == list(TARGETS)
    for tally in tallies:  # Neither all harmless, nor all refused at the door.
        assert [int(count) >= 5 for count in re.findall(r"\d+", tally)] == [True, True], tally
