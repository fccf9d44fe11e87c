"""What tests need to know about Windows. Each reason for a skip names what is lacking there."""

import ctypes
import os
import platform
import sys
import tempfile

import pytest

ON_WINDOWS = sys.platform == "win32"
ON_X86_64 = platform.machine() in ("x86_64", "AMD64")
ON_WINE = ON_WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")

CRASH = "access violation" if ON_WINDOWS else "Segmentation fault"
"""What a process is said to have died of, after it has read from a null pointer."""


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink(folder, link := os.path.join(folder, "link"))
        except OSError:
            return False
        return os.path.islink(link)


HAS_SYMLINKS = _can_link()


def not_on_windows(reason):
    return pytest.mark.skipif(ON_WINDOWS, reason=reason)


def not_on_wine(reason):
    return pytest.mark.skipif(ON_WINE, reason=reason)


only_on_windows = pytest.mark.skipif(not ON_WINDOWS, reason="it calls Windows itself")
needs_fork = not_on_windows("Windows has no fork")
needs_modes = not_on_windows("Windows has access lists, and no permission bits")
needs_symlinks = pytest.mark.skipif(
    not HAS_SYMLINKS, reason="Wine makes no symbolic links, and Windows only with a privilege"
)
