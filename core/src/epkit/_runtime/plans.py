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
    """

    def __init__(self, model: Model, providers: ProviderList, moves: tuple[Move, ...]) -> None:
        self.moves = moves
        self._make = functools.partial(model.plan, providers, moves=moves)
        self._lock = providers.lock
        self._ordinary: dict[frozenset[str], Plan] = {}
        self._variants = RecentPlans(MAX_VARIANTS, providers.lock)
        self.lease = Lease(self._close)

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

    def _close(self) -> None:
        self._variants.close()
        while self._ordinary:
            self._ordinary.popitem()[1].close()
