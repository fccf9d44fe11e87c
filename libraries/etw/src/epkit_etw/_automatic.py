"""The default listener. Where it has no work, it imports nothing more."""

import sys

from epkit.sdk import hookimpl
from epkit_graph.support.switches import is_switched_off


class _Idle:
    @hookimpl
    def epkit_session_opened(self) -> None:
        """Every listener needs one such hook."""


listener: type = _Idle
if sys.platform == "win32" and not is_switched_off("EPKIT_DIAGNOSTICS"):
    from epkit_etw._listener import EtwListener

    listener = EtwListener
