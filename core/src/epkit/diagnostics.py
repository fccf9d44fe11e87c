"""Profiles, listeners, and attaching to other processes. Events are in `epkit.sdk.events`."""

from epkit._events.listeners import Listener, listen
from epkit.errors import AttachError, ProfileError
from epkit.sdk import ProfileLevel
from epkit_diagnostics._attach import Attachment, Process, attach, processes
from epkit_diagnostics._profile import Profile
from epkit_diagnostics._summary import NodeTotal, Summary, Total, summarize
from epkit_diagnostics._trace_file import TraceFile, read_trace
from epkit_diagnostics._trace_format import TraceEvent

__all__ = [
    "AttachError",
    "Attachment",
    "Listener",
    "NodeTotal",
    "Process",
    "Profile",
    "ProfileError",
    "ProfileLevel",
    "Summary",
    "Total",
    "TraceEvent",
    "TraceFile",
    "attach",
    "listen",
    "processes",
    "read_trace",
    "summarize",
]
