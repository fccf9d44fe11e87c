"""Every exception and warning that epkit raises."""

from __future__ import annotations

from epkit_graph.errors import (
    Cancelled,
    CompileError,
    Error,
    InvalidInput,
    InvalidModel,
    ModelNotFound,
    OutOfMemory,
    ProviderError,
    SessionClosed,
    UnsupportedModel,
)

__all__ = [
    "AttachError",
    "Cancelled",
    "CompileError",
    "CompileWarning",
    "DeviceError",
    "DeviceLost",
    "DeviceRestarted",
    "Error",
    "FallbackError",
    "FallbackWarning",
    "InvalidInput",
    "InvalidModel",
    "InvalidOption",
    "ModelNotFound",
    "OutOfMemory",
    "OutOfRange",
    "ProfileError",
    "ProviderError",
    "SessionClosed",
    "ThrashingWarning",
    "UnsupportedModel",
    "WriteError",
]


class InvalidOption(Error, ValueError):
    """A provider's name, or an option, is unknown or has a bad value."""


class DeviceError(Error, RuntimeError):
    """The device failed and may recover. Core redoes the run without this provider."""


class DeviceLost(DeviceError):
    """The device failed for good. Core stops using it for the life of the process."""


class DeviceRestarted(DeviceError):
    """All that was on the device is gone. Each session opens it anew before using it again."""


class OutOfRange(DeviceError):
    """The device works, but not for this run's numbers. Core redoes only this run without it."""


class ProfileError(Error, OSError):
    """A profile cannot be started, or its trace cannot be written or read."""


class WriteError(Error, OSError):
    """A compiled file cannot be written. What was at its path is left as it was."""


class AttachError(Error, ConnectionError):
    """Another process cannot be traced."""


class FallbackError(Error, RuntimeError):
    """What `FallbackWarning` becomes under `strict=True`."""


class FallbackWarning(UserWarning):
    """Work runs somewhere other than where it was asked to run."""


class CompileWarning(UserWarning):
    """A compiled file is stale or incomplete, so opening it compiles from its source model."""


class ThrashingWarning(UserWarning):
    """A provider that needs static shapes is compiling again and again, because shapes vary."""


# Tracebacks then name each class where users import it, also those that the graph library defines.
for _name in __all__:
    globals()[_name].__module__ = __name__
