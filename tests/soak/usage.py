"""What this process holds, as the kernel sees it."""

import gc
import os
import time
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20


class Usage(NamedTuple):
    resident: int
    mappings: int
    threads: int
    descriptors: int

    def __str__(self):
        return (
            f"{self.resident / MIB:.1f} MiB, {self.mappings} mappings, {self.threads} threads, "
            f"{self.descriptors} descriptors"
        )


def usage():
    gc.collect()
    time.sleep(0.2)  # A thread that has been joined lives on in the kernel for a moment.
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(
        resident=pages * os.sysconf("SC_PAGE_SIZE"),
        mappings=len(Path("/proc/self/maps").read_text().splitlines()),
        threads=len(os.listdir("/proc/self/task")),
        descriptors=len(os.listdir("/proc/self/fd")),
    )


def assert_flat(before, after, slack):
    """`slack` is the growth in bytes that malloc's whims can explain."""
    print(f"\nbefore: {before}\nafter:  {after}")
    assert after.resident - before.resident <= slack
    assert after.mappings - before.mappings <= 20
    assert after.threads <= before.threads
    assert after.descriptors <= before.descriptors
