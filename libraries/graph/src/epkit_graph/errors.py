"""The exceptions that graphs can raise. Users know them as members of `epkit.errors`."""

from __future__ import annotations

from typing import Any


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


class ProviderError(Error, RuntimeError):
    """A provider has a bug: it broke the contract or raised a foreign exception."""
