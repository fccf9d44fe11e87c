"""What epkit must do when the process ends, also where Python itself is never finalized."""

from __future__ import annotations

import atexit
import traceback
from collections.abc import Callable

_actions: list[Callable[[], object]] = []


def at_exit(action: Callable[[], object]) -> None:
    """Like `atexit.register`, and also for `run_exit_actions`."""
    _actions.append(action)
    atexit.register(action)


def run_exit_actions() -> None:
    """For a program that has embedded Python. As in `atexit`, the last comes first, and all run."""
    while _actions:
        try:
            _actions.pop()()
        except Exception:
            traceback.print_exc()
