"""The sources that can start a session without a graph, and so without importing onnx."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from epkit._cache.partitions import Shelf
from epkit._cache.store import Store
from epkit._events import SessionDiagnostics
from epkit._lease import Lease
from epkit._planning.placement import describe_fallbacks
from epkit._planning.plan import Plan, Slot
from epkit._plugins.lineup import Lineup
from epkit._plugins.requests import Requests
from epkit._session.interface import Interface, Sizes
from epkit._session.options import SessionOptions
from epkit._session.origin import Origin
from epkit._session.signature import PLAIN, Signature, Variant
from epkit.errors import FallbackError, InvalidModel
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.frozen import frozen

if TYPE_CHECKING:
    from epkit._session.source import Source


@frozen()
class Context:
    """What a session gives to its source. `store` is `None` if the cache is off."""

    options: SessionOptions
    strict: bool
    diagnostics: SessionDiagnostics
    store: Store | None


class StoredSource(abc.ABC):
    """Has the members of a `Source`, and loads one only for a plan that was not stored."""

    def __init__(
        self, origin: Origin, context: Context, sizes: Sizes, interface: Interface | None
    ) -> None:
        self._origin = origin
        self._context = context
        self._sizes = sizes
        self._source: Source | None = None
        self._lock = Lock()
        self.path = origin.path
        self._adopt(interface)
        self.files = origin.paths
        self.lease = Lease(self._close)

    def complete(self, requests: Requests) -> Requests:
        return requests

    def plan(self, lineup: Lineup, excluded: frozenset[str], variant: Variant) -> Plan:
        if excluded or variant != PLAIN:
            return self._loaded().plan(lineup, excluded, variant)
        plan = self._first_plan(lineup)
        if self._context.strict and plan.placement.fallbacks:
            plan.close()
            raise FallbackError(describe_fallbacks(plan.placement.fallbacks))
        return plan

    def outputs(self, plan: Plan) -> list[Slot]:
        if self._source is None and self._interface is not None:
            return self._interface.outputs
        return self._loaded().outputs(plan)

    @abc.abstractmethod
    def _first_plan(self, lineup: Lineup) -> Plan:
        """The plan for the model as it stands, on all the providers."""

    def _adopt(self, interface: Interface | None) -> None:
        """Describe the model as it was stored, or else by loading it."""
        self._interface = interface
        known = interface or self._loaded()
        self.signature, self.metadata = known.signature, known.metadata

    def _shelves(self) -> Sequence[Shelf]:
        """Where to look for partitions before the cache."""
        return ()

    def _loaded(self) -> Source:
        with self._lock:
            if self._source is None:
                from epkit._session.source import Source  # Slow: it imports onnx.

                model = self._origin.load()
                source = Source(model, self._context, self._sizes, self._shelves())
                stored = self._interface
                if stored is not None and _names(stored.signature) != _names(source.signature):
                    source.lease.retire()
                    raise InvalidModel("the stored inputs and outputs are not those of the model")
                self._source = source
            return self._source

    def _close(self) -> None:
        if self._source is not None:
            self._source.lease.retire()
        self._origin.close()
        del self._origin, self._source


def _names(signature: Signature) -> list[list[str]]:
    return [list(signature.inputs), list(signature.required), signature.output_names]
