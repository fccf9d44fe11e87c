"""Every exception and warning that epkit raises."""

from __future__ import annotations

from typing import Any

__all__ = [
    "AttachError",
    "Cancelled",
    "CompileError",
    "CompileWarning",
    "DeviceError",
    "DeviceLost",
    "Error",
    "FallbackError",
    "FallbackWarning",
    "InvalidInput",
    "InvalidModel",
    "InvalidOption",
    "ModelNotFound",
    "OutOfMemory",
    "ProfileError",
    "ProviderError",
    "SessionClosed",
    "UnsupportedModel",
    "WriteError",
]


class Error(Exception):
    """The root of epkit's exceptions.

    Providers give the cause and, where they know it, the node. Core adds the provider's name.
    """

    def __init__(self, cause: str, *, node: str | None = None, provider: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.node = node
        self.provider = provider

    def __str__(self) -> str:
        places = []
        if self.node is not None:
            places.append(f"node {self.node!r}")
        if self.provider is not None:
            places.append(f"provider {self.provider!r}")
        return f"{' on '.join(places)}: {self.cause}" if places else self.cause


class ModelNotFound(Error, FileNotFoundError):
    """The model file, or a file of its external data, does not exist."""


class InvalidModel(Error, ValueError):
    """The model is damaged or breaks the ONNX specification. No provider could run it."""


class UnsupportedModel(Error, NotImplementedError):
    """The model is valid, but no provider takes one of its nodes.

    Attributes:
        placement: A `Placement` of the other nodes, with the `obstacles`. `None` if the model was
            refused before any provider was asked.
    """

    placement: Any = None  # Its class is in a higher layer.


class InvalidOption(Error, ValueError):
    """A provider's name, or an option, is unknown or has a bad value."""


class InvalidInput(Error, ValueError):
    """A feed is missing or wrong, or led to a bad shape or index. Never a reason to fail over."""


class OutOfMemory(Error, MemoryError):
    """A tensor does not fit in the host's memory."""


class Cancelled(Error, RuntimeError):
    """The run was stopped through `RunOptions.terminate`."""


class SessionClosed(Error, RuntimeError):
    """The session was used after `close()`."""


class CompileError(Error, RuntimeError):
    """A provider cannot compile what it claimed. Core offers those nodes to the next one."""


class DeviceError(Error, RuntimeError):
    """The device failed and may recover. Core redoes the run without this provider."""


class DeviceLost(DeviceError):
    """The device failed for good. Core stops using it for the life of the process."""


class ProviderError(Error, RuntimeError):
    """A provider has a bug: it broke the contract or raised a foreign exception."""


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
