"""The event bus: what sessions and loggers publish, and the listener plugins that receive it."""

from epkit._events.logs import core_logger, follow_log_level
from epkit._events.session import SessionDiagnostics
from epkit.sdk.events import PartitionInfo

__all__ = ["PartitionInfo", "SessionDiagnostics", "core_logger", "follow_log_level"]
