"""A model that is small enough for its whole plan to be found in the cache by its contents."""

from __future__ import annotations

import sys
from typing import Any

from epkit._cache.container import Damaged, Writer, expecting_damage
from epkit._cache.keys import key_of, local_target_of, stamp_of_epkit
from epkit._cache.store import Store
from epkit._events import core_logger
from epkit._planning.plan import Plan
from epkit._planning.saving import add_executables, has_bytes, partitions_of
from epkit._plugins.lineup import Lineup
from epkit._plugins.provider import Provider
from epkit._plugins.requests import Requests
from epkit._session.interface import Interface, Sizes
from epkit._session.options import settings_of
from epkit._session.origin import Origin
from epkit._session.signature import PLAIN
from epkit._session.snapshot import Snapshot, consulted, encode_snapshot
from epkit._session.stored_source import Context, StoredSource
from epkit.errors import Error
from epkit_graph.support.interruptions import reraise_interruption

MAX_MODEL_BYTES = 128 << 20
"""With its external data. A larger model would fill a cache that nobody asked for."""

_KIND = "plan"


class CachedSource(StoredSource):
    """The key is what is known before any provider is opened. The entry vouches for the rest."""

    def __init__(self, origin: Origin, context: Context, store: Store, requests: Requests) -> None:
        sizes, settings = Sizes.of(context.options), settings_of(context.options)
        self._store = store
        self._key: str | None = key_of(
            _KIND,
            origin.storage.digest(),
            [[name, sorted(map(repr, options.items()))] for name, options in requests.items()],
            [sizes.encode(), settings.optimize, dict(settings.config)],
            [sys.prefix, stamp_of_epkit()],
        )
        self._snapshot = _find(store, self._key, origin)
        interface = None if self._snapshot is None else self._snapshot.interface
        super().__init__(origin, context, sizes, interface)

    def _first_plan(self, lineup: Lineup) -> Plan:
        # The key stands for the session's first list of providers alone.
        key, snapshot, self._key, self._snapshot = self._key, self._snapshot, None, None
        if key is not None and snapshot is not None:
            try:
                if (plan := snapshot.restore(lineup, self._context.diagnostics)) is not None:
                    core_logger.info("the plan comes from the compile cache")
                    self._store.mark_used(key)
                    return plan
            except (Damaged, OSError) as error:
                self._store.pass_over(key, error)
            finally:
                snapshot.container.close_unless_watched()
            self._adopt(None)  # The session is still opening, and keeps nothing of such an entry.
        plan = self._loaded().plan(lineup, frozenset(), PLAIN)
        try:
            if key is not None and self._is_worth_keeping(plan, lineup):
                self._store.save(key, _KIND, lambda writer: self._write(plan, lineup, writer))
        except Error as error:  # A device that has failed will say so again in the first run.
            reraise_interruption()
            core_logger.warning("the plan is not cached: %s", error)
        except BaseException:
            plan.close()
            raise
        return plan

    def _is_worth_keeping(self, plan: Plan, lineup: Lineup) -> bool:
        """A provider without `epkit_load` has not promised to answer the same next time."""
        providers = consulted(plan, lineup)
        return (
            self._origin.size <= min(MAX_MODEL_BYTES, self._store.limit)
            and bool(providers)
            and all(provider.plugin.has("epkit_load") for provider in providers)
            and all(map(has_bytes, partitions_of(plan)))
            and all(fallback.kind != "compile" for fallback in plan.placement.fallbacks)
        )

    def _write(self, plan: Plan, lineup: Lineup, writer: Writer) -> dict[str, Any]:
        interface = Interface(self.signature, self.metadata, self._loaded().outputs(plan))
        sections = add_executables(plan, writer)
        external = self._origin.files.opened
        return {
            "subject": self._loaded().subject,
            "providers": list(plan.placement.counts),
            "external": {location: each.digest() for location, each in external.items()},
            **encode_snapshot(plan, interface, lineup, _target, sections, writer),
        }

    def _close(self) -> None:
        if self._snapshot is not None:
            self._snapshot.container.close()
        super()._close()


def _target(provider: Provider) -> dict[str, str]:
    return {"digest": local_target_of(provider)}


def _find(store: Store, key: str, origin: Origin) -> Snapshot | None:
    container = store.open(key)
    if container is None:
        return None
    try:
        with expecting_damage():
            external = dict(container.contents["external"])
        for location, digest in external.items():
            storage = origin.files.open(location)
            if origin.size > MAX_MODEL_BYTES or storage.digest() != digest:
                raise Damaged(f"was made for other contents of {location!r}")
        return Snapshot(container, _target)
    except (Damaged, Error) as error:  # Loading the model will say what is wrong with its files.
        container.close()
        store.pass_over(key, error)
        return None
