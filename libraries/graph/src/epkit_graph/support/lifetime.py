"""Releasing what an object holds when it is collected, and never because the program ends.

`weakref.finalize` cannot promise that. It is made wanting to run at exit, so another thread's exit
may run it before that is changed; and once it has had its turn at exit, calling it does nothing.
Exit handlers and daemon threads still use sessions then.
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
    # Not read as globals, which may be gone when Python collects its last objects.
    key, pending, is_finalizing = object(), _pending, sys.is_finalizing
    calls = [(action, arguments)]

    def finish(_: object = None) -> None:
        if pending.pop(key, None) is not None and not is_finalizing():
            function, given = calls.pop()  # A caller who keeps `finish` no longer keeps these.
            function(*given)

    pending[key] = weakref.ref(owner, finish)
    return finish
