"""The objects that stand behind onnxruntime's `OrtEpFactory` and `OrtEp`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import epkit
from epkit._api.compiling import NoSession
from epkit._api.options import checked_copy, context_of
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiler
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList
from epkit.errors import InvalidOption
from epkit.sdk import ProfileLevel, Unavailable
from epkit_onnxruntime._plugin.api import Address, Api
from epkit_onnxruntime._plugin.log import Logger, forwarder
from epkit_onnxruntime._plugin.options import read_options

if TYPE_CHECKING:
    from epkit._planning.planner import Planner
    from epkit_onnxruntime._plugin.claims import Group
    from epkit_onnxruntime._plugin.fused import FusedNode, GroupModel
    from epkit_onnxruntime._plugin.reading import HostGraph

_FIRST_WITH_MANY_GRAPHS = (1, 25)
"""Earlier releases give the same names to the fused nodes of different graphs, and then fail."""

_MAX_NAMED = 3


class Factory:
    """One registration of the library.

    Args:
        registered: The provider's name, in any spelling, or the path of its Python file.
        functions: The addresses of onnxruntime's functions, by name.
        release: onnxruntime's version.

    Attributes:
        name: What onnxruntime calls the provider.
    """

    def __init__(
        self, registered: str, functions: Mapping[str, Address], release: str, logger: Address
    ) -> None:
        status = epkit.provider_status(registered)
        if not status.loads:  # Whether it has a device depends on each session's options.
            raise _unusable(status.name, status.unavailable)
        self.provider = status.name
        self.name = status.name if registered.endswith(".py") else registered
        self.vendor = status.distribution or "epkit"
        self.version = status.version or epkit.__version__
        self.api = Api(functions)
        self.logger = Logger(self.api, logger)
        self.takes_many_graphs = tuple(map(int, release.split(".")[:2])) >= _FIRST_WITH_MANY_GRAPHS

    def create(self, session_options: Address, logger: Address) -> HostedProvider:
        return HostedProvider(self, self.api.config_entries(session_options), logger)


class HostedProvider:
    """The provider within one of onnxruntime's sessions."""

    def __init__(self, factory: Factory, entries: Mapping[str, str], logger: Address) -> None:
        self._factory, self._api, self._name = factory, factory.api, factory.provider
        self._logger = Logger(self._api, logger)
        self._options, session_options = read_options(factory.name, entries)
        self._session_options = checked_copy(session_options)
        status = epkit.provider_status(self._name, self._options)
        if not status.usable:
            raise _unusable(self._name, status.unavailable)
        self._offered: dict[frozenset[str], tuple[str, GroupModel]] = {}
        self._fused: list[FusedNode] = []
        self._first_refusal = "it could not be asked"
        forwarder.add(self, factory.logger)

    def claim(self, graph: Address) -> list[list[Address]]:
        """The groups of nodes to fuse. onnxruntime compiles them next, unless it only asks."""
        from epkit_onnxruntime._plugin.claims import claim  # Slow: these import onnx.
        from epkit_onnxruntime._plugin.fused import GroupModel
        from epkit_onnxruntime._plugin.reading import HostGraph

        self._offered = {}
        with contextlib.closing(HostGraph(self._api, graph)) as host:
            if reason := self._objection(host):
                groups: list[Group] = []
                refusals = {name: reason for name in host.addresses if name not in host.taken}
            else:
                with self._planning() as (planner, provider):
                    groups, refusals = claim(host, planner, provider)
            for number, group in enumerate(groups, len(self._fused)):
                name = f"{host.name} (group {number} in onnxruntime)"
                model = GroupModel(
                    dataclasses.replace(group.graph, name=name), self._session_options
                )
                self._offered[frozenset(model.outputs)] = name, model
            taken = sum(len(group.names) for group in groups)
            self._log_placement(host.name, host.ops(), taken, refusals)
            return [[host.addresses[name] for name in group.names] for group in groups]

    def compile(self, fused_node: Address) -> FusedNode:
        from epkit_onnxruntime._plugin.fused import FusedNode

        name, model = self._offered.pop(frozenset(self._api.names("Outputs", fused_node)))
        with forwarder.opening(name):
            providers = [(self._name, self._options)]
            session = epkit.InferenceSession(model.contents, model.options, providers)
        self._fused.append(FusedNode(self._api, fused_node, model, session))
        return self._fused[-1]

    def warn_of_idleness(self) -> None:
        """For the first run, if nothing was compiled. Until then, another graph may be offered."""
        self._logger.log(
            logging.WARNING,
            f"provider {self._name!r} took none of the model's nodes ({self._first_refusal}). "
            "Remedy: take it off the list; the log's level INFO gives every reason.",
        )

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(forwarder.remove, self)
            for fused in self._fused:
                cleanup.callback(fused.close)

    def _objection(self, host: HostGraph) -> str | None:
        """Why onnxruntime would fail if any node of the graph were fused."""
        if not self._factory.takes_many_graphs and (host.is_body or self._fused):
            return "onnxruntime before 1.25 can fuse nodes only once, in the main graph"
        return "onnxruntime has yet to inline this body" if host.will_be_inlined else None

    @contextlib.contextmanager
    def _planning(self) -> Iterator[tuple[Planner, Provider]]:
        """A planner that offers nodes to this provider alone. The fallback providers only fold."""
        from epkit._planning.planner import Planner

        with contextlib.ExitStack() as cleanup:
            nobody = NoSession()
            diagnostics = SessionDiagnostics(describe=nobody.describe, on_profile=nobody.on_profile)
            cleanup.callback(diagnostics.close, quiet=True)
            options = self._session_options
            settings = context_of(
                options, None, diagnostics, strict=False, fails_over=False
            ).settings
            providers = ProviderList({self._name: dict(self._options)}, settings, ProfileLevel.OFF)
            cleanup.callback(providers.close)
            if (provider := providers.get(self._name)) is None:
                raise _unusable(self._name, providers.unusable()[self._name])
            others = frozenset(providers.names) - {self._name}
            yield Planner(providers, {}, Compiler(diagnostics), False, 1, others), provider

    def _log_placement(
        self, graph: str, ops: Mapping[str, str], taken: int, refusals: Mapping[str, str]
    ) -> None:
        who = f"{graph}: provider {self._name!r}"
        groups = len(self._offered)
        self._logger.log(logging.INFO, f"{who} takes {taken} of {len(ops)} nodes; groups: {groups}")
        by_reason: dict[str, list[str]] = {}
        for name, reason in refusals.items():
            by_reason.setdefault(f"{ops[name]}: {reason}", []).append(name)
        ranked = sorted(by_reason, key=lambda reason: -len(by_reason[reason]))
        self._first_refusal = ranked[0] if ranked else "none was left for it"
        for reason in ranked:
            names = by_reason[reason]
            shown = ", ".join(map(repr, names[:_MAX_NAMED]))
            more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
            self._logger.log(logging.INFO, f"{who} leaves {shown}{more} ({reason})")


def _unusable(name: str, why: Unavailable | None) -> InvalidOption:
    assert why is not None
    return InvalidOption(f"provider {name!r} cannot be used: {why.cause}. Remedy: {why.remedy}.")
