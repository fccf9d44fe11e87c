"""Whole plans in the compile cache, found by the contents of their model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from epkit._artifacts.background import Background
from epkit._artifacts.cache_folder import CacheFolder
from epkit._artifacts.container import Damaged, Writer, expecting_damage
from epkit._artifacts.keys import key_of, local_target_of, stamp_of_epkit
from epkit._artifacts.model_file import ModelFile
from epkit._artifacts.plan_format import add_executables, encode_constraints, has_bytes
from epkit._artifacts.stored_plan import StoredPlan, consulted_providers, encode_stored_plan
from epkit._events import SessionDiagnostics, core_logger
from epkit._planning.compilation import ExecutableCache
from epkit._planning.interface import Constraints, Interface
from epkit._planning.plan import Plan
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests, without_run_time_options
from epkit.errors import Error
from epkit.sdk import Settings
from epkit_graph.support.concurrency import cached_property
from epkit_graph.support.interruptions import reraise_interruption

MAX_MODEL_BYTES = 128 << 20
"""With its external data. Larger models would soon fill a cache that the user never asked for."""

_KIND = "plan"


def is_cacheable(given: object, file: ModelFile) -> bool:
    """A `ModelProto` is not: onnx is imported already, and such models are often used only once."""
    is_path_or_bytes = isinstance(given, str | os.PathLike | bytes | bytearray | memoryview)
    return is_path_or_bytes and file.size <= MAX_MODEL_BYTES


class CachedPlan:
    """The `PlanStore` in the compile cache.

    Its key covers only what is known before any provider is opened: the model's bytes, the list of
    providers and the options. The entry records the external data and the devices that it was made
    for, and those are compared when it is read.

    The key ends with the model's size. So most misses are known at once, and the model is then
    hashed while it is loaded and compiled.
    """

    def __init__(
        self,
        cache: CacheFolder,
        file: ModelFile,
        requests: Requests,
        constraints: Constraints,
        settings: Settings,
        diagnostics: SessionDiagnostics,
    ) -> None:
        self._cache = cache
        self._file = file
        self._diagnostics = diagnostics
        requests = without_run_time_options(requests)
        self._circumstances = key_of(
            [[name, sorted(map(repr, options.items()))] for name, options in requests.items()],
            [encode_constraints(constraints), settings.optimize, dict(settings.config)],
            [sys.prefix, stamp_of_epkit()],
        )
        self._loads = 0
        self._ending = f"{file.storage.size:012x}"
        may_hit = cache.has_key_ending(self._ending)
        self._digest = Background(file.storage.digest, 0 if may_hit else file.storage.size)
        self._stored = self._find() if may_hit else None
        self.interface = None if self._stored is None else self._stored.interface
        self.requests: Requests = {}
        self.executable_caches: Sequence[ExecutableCache] = ()

    def load(self, providers: ProviderList) -> Plan | None:
        self._loads += 1
        stored, self._stored = self._stored, None
        if stored is None:
            return None
        try:
            if (plan := stored.restore(providers, self._diagnostics)) is not None:
                core_logger.info("the plan comes from the compile cache")
                self._cache.mark_used(self._key)
                return plan
        except (Damaged, OSError) as error:
            self._cache.log_unusable(self._key, error)
        finally:
            stored.container.close_unless_watched()
        self.interface = None
        return None

    def save(self, plan: Plan, interface: Interface, providers: ProviderList) -> None:
        if self._loads > 1:  # The key was made from the session's first list of providers.
            return

        def write(writer: Writer) -> dict[str, Any]:
            sections = add_executables(plan, writer)
            external = self._file.external.opened
            return {
                "subject": self._file.path or interface.metadata.graph_name,
                "providers": list(plan.placement.counts),
                "external": {location: each.digest() for location, each in external.items()},
                **encode_stored_plan(plan, interface, providers, _target, sections, writer),
            }

        try:
            if self._is_worth_keeping(plan, providers):
                self._cache.save(self._key, _KIND, write)
        except Error as error:  # If the device has failed, the first run will report that.
            reraise_interruption()
            core_logger.warning("the plan is not cached: %s", error)

    def close(self) -> None:
        self._digest.wait()
        if self._stored is not None:
            self._stored.container.close()

    @cached_property
    def _key(self) -> str:
        whole = key_of(_KIND, self._digest.result(), self._circumstances)
        return whole[: -len(self._ending)] + self._ending

    def _find(self) -> StoredPlan | None:
        container = self._cache.open(self._key)
        if container is None:
            return None
        try:
            with expecting_damage():
                external = dict(container.contents["external"])
            for location, digest in external.items():
                storage = self._file.external.open(location)
                if self._file.size > MAX_MODEL_BYTES or storage.digest() != digest:
                    raise Damaged(f"was made for other contents of {location!r}")
            return StoredPlan(container, _target)
        except (Damaged, Error) as error:  # If a file of the model is bad, loading will say so.
            container.close()
            self._cache.log_unusable(self._key, error)
            return None

    def _is_worth_keeping(self, plan: Plan, providers: ProviderList) -> bool:
        # Only a provider with `epkit_load` promises to claim the same nodes next time.
        consulted = consulted_providers(plan, providers)
        return (
            self._file.size <= min(MAX_MODEL_BYTES, self._cache.limit)
            and bool(consulted)
            and all(provider.plugin.has("epkit_load") for provider in consulted)
            and all(map(has_bytes, plan.partitions()))
            and all(fallback.kind != "compile" for fallback in plan.placement.fallbacks)
        )


def _target(provider: Provider) -> dict[str, str]:
    return {"digest": local_target_of(provider)}
