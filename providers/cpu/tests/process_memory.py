"""How much RAM this process holds, in bytes."""

import re
import sys
from pathlib import Path


def _counter(on_linux, on_windows):
    if sys.platform == "win32":
        import win32process

        return win32process.GetProcessMemoryInfo(win32process.GetCurrentProcess())[on_windows]
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{on_linux}:\s*(\d+)", status)[1]) << 10


def resident_bytes():
    return _counter("VmRSS", "WorkingSetSize")


def peak_bytes():
    return _counter("VmHWM", "PeakWorkingSetSize")
