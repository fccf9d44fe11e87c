"""Looking inside a process: logs, profiles, listeners and the channel that `epkit trace` uses.

Profiles and listeners are imported when they are first used, since most processes have neither.
"""

from epkit._events.logs import core_logger, follow_log_level
from epkit._events.session import SessionDiagnostics
from epkit.sdk.events import PartitionInfo

__all__ = ["PartitionInfo", "SessionDiagnostics", "core_logger", "follow_log_level"]
