"""Looking inside a process: logs, profiles, listeners and the channel that `epkit trace` uses."""

from epkit._diagnostics.logs import core_logger, follow_log_level
from epkit._diagnostics.profile import Profile
from epkit._diagnostics.session import SessionDiagnostics
from epkit.sdk.events import PartitionInfo

__all__ = ["PartitionInfo", "Profile", "SessionDiagnostics", "core_logger", "follow_log_level"]
