"""The plans that one engine serves from."""

from __future__ import annotations

import contextlib
import functools

from epkit._lease import Lease
from epkit._planning.interface import PLAIN, Variant
from epkit._planning.placement import Move
from epkit._planning.plan import Plan, RecentPlans
from epkit._plugins.provider_list import ProviderList
from epkit._runtime.model import Model

MAX_VARIANTS = 8
"""How many plans are kept for runs that override initializers or fetch inner values."""


class Plans:
    """A model's plans on a list of providers, with the same `moves`. Each is made on first use.

    Attributes:
        lease: Held by each run that may meet a swap to other plans. Retiring it closes them all.
        afterwards: What is to be closed after them.
    """

    def __init__(self, model: Model, providers: ProviderList, moves: tuple[Move, ...]) -> None:
        self.moves = moves
        self._model = model
        self._providers = providers
        self._make = functools.partial(model.plan, providers, moves=moves)
        self._lock = providers.lock
        self._ordinary: dict[frozenset[str], Plan] = {}
        self._variants = RecentPlans(MAX_VARIANTS, providers.lock)
        self._handed_on: set[frozenset[str]] = set()
        self.lease = Lease(self._close)
        self.afterwards = contextlib.ExitStack()

    def ordinary(self, excluded: frozenset[str]) -> Plan:
        """The ordinary plan without these providers. It is kept, so switching back is free."""
        if excluded not in self._ordinary:
            with self._lock:
                if excluded not in self._ordinary:
                    self._ordinary[excluded] = self._make(excluded, PLAIN)
        return self._ordinary[excluded]

    def variant(
        self, excluded: frozenset[str], variant: Variant
    ) -> contextlib.AbstractContextManager[Plan]:
        """Borrow the plan of any variant."""
        if variant == PLAIN:
            return contextlib.nullcontext(self.ordinary(excluded))
        make = functools.partial(self._make, excluded, variant)
        return self._variants.use((excluded, variant), make)

    def successor(self, name: str) -> Plans:
        """Plans for after a provider has been opened anew. They take over those without it."""
        successor = Plans(self._model, self._providers, self.moves)
        successor._ordinary = {key: plan for key, plan in self._ordinary.items() if name in key}
        self._handed_on = set(successor._ordinary)
        self.afterwards.enter_context(successor.lease)  # Runs on these may still use them.
        return successor

    def _close(self) -> None:
        with self.afterwards:
            self._variants.close()
            while self._ordinary:
                excluded, plan = self._ordinary.popitem()
                if excluded not in self._handed_on:
                    plan.close()
