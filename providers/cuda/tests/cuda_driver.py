"""Choosing the driver to test on. As a script, it runs a command with that driver.

EPKIT_TEST_DRIVER may be `real` or `stand-in`. By default the real one is used if it has a GPU.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

_TESTS = Path(__file__).parent
_BUILD = _TESTS.parents[2] / "build" / "stand-in"


def has_real_gpu():
    probe = _TESTS.parent / "src/epkit_cuda/_probe.py"
    answer = subprocess.run([sys.executable, "-I", probe], capture_output=True, text=True)
    return '"architecture"' in answer.stdout and "Stand-in" not in answer.stdout


def choose():
    """Whether the stand-in is used. If so, this process and its children find it as the driver."""
    wanted = os.environ.get("EPKIT_TEST_DRIVER") or ("real" if has_real_gpu() else "stand-in")
    if wanted == "real":
        if not has_real_gpu():
            raise SystemExit("EPKIT_TEST_DRIVER is `real`, but no driver reports a GPU")
        return False
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    subprocess.run(["make", "-s", jobs, "-C", _TESTS / "stand_in", f"OUT={_BUILD}"], check=True)
    ctypes.CDLL(str(_BUILD / "libcuda.so.1"))
    folders = [str(_BUILD), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return True


if __name__ == "__main__":
    choose()
    os.execvp(sys.argv[1], sys.argv[1:])
