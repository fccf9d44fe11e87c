"""A sample of `make fuzz`, and proof that its workers notice what they are there to notice."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.workers import run_capped

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def test_damaged_cases_end_in_a_result_or_an_error():
    command = [sys.executable, "-m", "tests.fuzz", "--count", "500"]
    finished = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for outcome in ("result", "error"):  # Neither all harmless, nor all refused at the door.
        assert int(re.search(rf"(\d+) {outcome}", finished.stdout)[1]) >= 50


def spin():
    while True:
        pass


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_report_each_way_to_fail_and_carry_on():
    trials = [
        lambda: os.kill(os.getpid(), signal.SIGSEGV),
        spin,
        lambda: ("result", len(bytearray(1 << 30))),
        lambda: os._exit(3),
        lambda: ("result", ""),
    ]
    found = run_capped(lambda i: trials[i](), len(trials), seconds=0.5, memory_bytes=256 << 20)
    assert [each[1] for each in found] == ["crash", "hang", "exception", "crash", "result"]
