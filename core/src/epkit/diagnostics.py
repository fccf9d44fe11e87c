"""Profiles, listeners, and attaching to other processes. Events are in `epkit.sdk.events`."""

from epkit._diagnostics.attach import Attachment, Process, attach, processes
from epkit._diagnostics.listeners import Listener, listen
from epkit._diagnostics.profile import Profile
from epkit._diagnostics.summary import Summary, Total, summarize
from epkit._diagnostics.trace_file import TraceFile, read_trace
from epkit._diagnostics.trace_format import TraceEvent
from epkit.errors import AttachError, ProfileError
from epkit.sdk import ProfileLevel

__all__ = [
    "AttachError",
    "Attachment",
    "Listener",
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
