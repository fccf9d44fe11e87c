"""Who is trusted when the user names nobody."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import epkit
from epkit.sdk import Graph, Node, hookimpl
from epkit_toolkit import decompose
from epkit_tools._verify.sessions import registered

_DECOMPOSING = "reference-decomposed"


@contextlib.contextmanager
def default_side(tested: str | None) -> Iterator[list[str]]:
    """The list of providers. `tested` is `None` if even that is unknown, and so may be `cpu`."""
    # The user has listed nobody, so nothing is a fallback. The report says who served.
    with warnings.catch_warnings(action="ignore", category=epkit.FallbackWarning):
        if tested not in ("cpu", None):
            yield ["cpu"]
            return
        with registered(_DECOMPOSING, _Decomposing(epkit.provider_status("reference").plugin)):
            yield ["reference", _DECOMPOSING]


class _Decomposing:
    """A provider that is also offered the nodes that it refuses as simpler ones.

    That keeps com.microsoft's operators, which the reference provider lacks, away from `cpu`.
    """

    def __init__(self, plugin: object) -> None:
        for name in dir(plugin):
            if name.startswith("epkit_"):
                setattr(self, name, getattr(plugin, name))

    @hookimpl
    def epkit_decompose(self, node: Node) -> Graph | None:
        return decompose(node)
