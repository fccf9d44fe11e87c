"""Releasing an object's resources when it is collected, but not when the program exits.

Exit handlers and daemon threads may still use a session at exit, so `weakref.finalize` does not
fit. It starts with `atexit` true, and an exit can run it before another thread has cleared that.
And once its own exit handler has run, calling it does nothing.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable

_pending: dict[object, weakref.ref[object]] = {}


def when_collected(
    owner: object, action: Callable[..., object], *arguments: object
) -> Callable[[], None]:
    """Call `action` once: when the result is called, or when `owner` is collected.

    Neither `action` nor its arguments may refer to `owner`.
    """
    # Bound locally, since globals may be gone when Python collects its last objects.
    key, pending, is_finalizing = object(), _pending, sys.is_finalizing
    calls = [(action, arguments)]

    def finish(_: object = None) -> None:
        if pending.pop(key, None) is not None and not is_finalizing():
            function, given = calls.pop()  # So that keeping `finish` does not keep these alive.
            function(*given)

    pending[key] = weakref.ref(owner, finish)
    return finish
