"""What a session needs of a place that keeps plans: the compile cache, or a compiled file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from epkit._planning.compilation import ExecutableCache
from epkit._planning.interface import Interface
from epkit._planning.plan import Plan
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests


class PlanStore(Protocol):
    """Keeps the plan of one model, so that a session can start without loading the graph.

    Attributes:
        interface: The model's inputs, outputs and metadata, if they are stored. `load` sets this
            to `None` if it finds that the stored data cannot be used.
        requests: Providers and options to use where the user gives none.
        executable_caches: Where to look for single partitions when a plan is made anew.
    """

    interface: Interface | None
    requests: Requests
    executable_caches: Sequence[ExecutableCache]

    def load(self, providers: ProviderList) -> Plan | None:
        """The stored plan, if there is one and these providers would make the same."""

    def save(self, plan: Plan, interface: Interface, providers: ProviderList) -> None:
        """Called with the plan that was made because `load` gave none."""

    def close(self) -> None:
        """Let go of the store's files."""


class NoPlanStore:
    """The store of a model whose plan is never kept."""

    def __init__(self) -> None:
        self.interface: Interface | None = None
        self.requests: Requests = {}
        self.executable_caches: Sequence[ExecutableCache] = ()

    def load(self, providers: ProviderList) -> None:
        return None

    def save(self, plan: Plan, interface: Interface, providers: ProviderList) -> None:
        """Nothing is kept."""

    def close(self) -> None:
        """Nothing is open."""
