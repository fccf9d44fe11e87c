"""Marks for the tests that need what Windows lacks. Each reason names that."""

import os
import sys

import pytest

ON_WINDOWS = sys.platform == "win32"


def not_on_windows(reason):
    return pytest.mark.skipif(ON_WINDOWS, reason=reason)


only_on_windows = pytest.mark.skipif(not ON_WINDOWS, reason="it calls Windows itself")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
