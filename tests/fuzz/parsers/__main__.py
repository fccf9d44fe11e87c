"""Checks that each of our parsers takes damaged input or raises an `epkit.Error`: `make fuzz`."""

import argparse
import collections
import logging
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import epkit
from epkit.errors import ProviderError
from tests.fuzz.parsers import diagnostics, models, stored
from tests.fuzz.workers import run_capped

TARGETS = {
    target.__name__: target
    for target in (
        models.scanner,
        models.models,
        stored.compiled_files,
        stored.cache_entries,
        stored.cpu_programs,
        diagnostics.traces,
        diagnostics.requests,
        diagnostics.replies,
    )
}
"""Each takes a folder and gives a trial, which takes a generator and may name its own outcome."""

ACCEPTABLE = ("accepted", "refused")
MAX_GROWTH = 256 << 20
"""What one trial may add to the resident memory. No input has more than a megabyte."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of: {', '.join(TARGETS)}; by default all")
    parser.add_argument("--count", type=int, default=3000, help="trials for each target")
    parser.add_argument("--first", type=int, default=0, help="the first trial's number, its seed")
    parser.add_argument("--seconds", type=float, default=10, help="processor time for each trial")
    parser.add_argument("--memory", type=int, default=2048, help="MiB for a worker; 0 for no cap")
    arguments = parser.parse_args()

    sys.stdout.reconfigure(errors="backslashreplace")
    for category in (epkit.FallbackWarning, epkit.CompileWarning):
        warnings.simplefilter("ignore", category)
    logging.getLogger("epkit").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory(prefix="epkit-fuzz-") as root:
        os.environ["EPKIT_CACHE_DIR"] = f"{root}/cache"
        os.environ["EPKIT_DIAGNOSTICS_DIR"] = f"{root}/sockets"
        passed = [_fuzz(name, Path(root, name), arguments) for name in arguments.targets or TARGETS]
    return 0 if all(passed) else 1


def _fuzz(name, folder, arguments):
    folder.mkdir(0o700)
    trial, outcomes = TARGETS[name](folder), collections.Counter()
    for index, outcome, detail in run_capped(
        lambda index: attempt(trial, random.Random(arguments.first + index)),
        arguments.count,
        seconds=arguments.seconds,
        memory_bytes=arguments.memory << 20 or None,
    ):
        outcomes[outcome] += 1
        if outcome not in ACCEPTABLE:
            print(
                f"{outcome}: {name} --first {arguments.first + index}\n{detail:.2000}", flush=True
            )
    tally = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{name}: {tally}", flush=True)
    return outcomes.keys() <= set(ACCEPTABLE)


def attempt(trial, rng):
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = _peak_bytes()
    try:
        outcome = trial(rng) or "accepted"
    except ProviderError:  # A foreign exception, in core's wrapping.
        return "exception", traceback.format_exc(limit=-3)
    except epkit.Error:
        outcome = "refused"
    if (growth := _peak_bytes() - before) > MAX_GROWTH:
        return "huge allocation", f"{growth >> 20} MiB"
    return outcome, ""


def _peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


if __name__ == "__main__":
    sys.exit(main())
