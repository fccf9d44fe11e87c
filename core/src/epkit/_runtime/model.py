"""A session's model, and where its plans come from."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from epkit._artifacts.compiled_file import CompiledFile, CompiledPlan
from epkit._artifacts.model_file import Edit, ModelFile, ModelMessage
from epkit._artifacts.partition_cache import PartitionCache
from epkit._artifacts.plan_cache import CachedPlan, is_cacheable
from epkit._artifacts.plan_store import NoPlanStore, PlanStore
from epkit._lease import Lease
from epkit._planning.compilation import Compiler
from epkit._planning.interface import PLAIN, Constraints, Interface, Variant
from epkit._planning.placement import Move, describe_fallbacks
from epkit._planning.plan import Plan, Slot
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests, complete_requests
from epkit._runtime.context import SessionContext
from epkit._runtime.signature import Signature
from epkit.errors import FallbackError, InvalidModel
from epkit_graph.support.concurrency import Lock

if TYPE_CHECKING:
    from epkit._artifacts.move_cache import CachedMoves
    from epkit._planning.model_planner import ModelPlanner
    from epkit._planning.planner import Planner
    from epkit.sdk import Graph
    from epkit_graph.load.model import ModelSource


class Model:
    """Gives plans: from its store if that has one, or else by loading the graph and planning.

    The graph is loaded only when it is needed, since that takes the slow import of onnx.

    Attributes:
        lease: Held by each engine, to keep the model's files open for the plans it may yet need.
        files: The paths of those files.
        padding: How runs are padded, if the model has a dimension with buckets.
    """

    def __init__(
        self,
        file: ModelFile | ModelMessage,
        store: PlanStore,
        constraints: Constraints,
        context: SessionContext,
    ) -> None:
        """The file and the store become this object's to close."""
        self._file = file
        self._store = store
        self._constraints = constraints
        self._context = context
        self._planner: ModelPlanner | None = None
        self._lock = Lock()
        self.lease = Lease(self._close)
        try:
            self._set_interface(store.interface or self._load().interface)
            self.padding = self._load().padding if constraints.buckets else None
        except BaseException:
            self.lease.retire()
            raise
        self.files = file.paths

    def complete(self, requests: Requests) -> Requests:
        """The providers to use, given those that the user listed."""
        return complete_requests(requests, self._store.requests)

    def plan(
        self,
        providers: ProviderList,
        excluded: frozenset[str],
        variant: Variant,
        moves: tuple[Move, ...],
    ) -> Plan:
        """A new plan, for the caller to close. Call this with the lock of `providers` held."""
        # Only the ordinary plan is ever stored, and without the partitions that checking needs.
        if excluded or moves or variant != PLAIN or self._context.checks_providers:
            return self._load().plan(providers, excluded, variant, moves)
        plan = self._store.load(providers) or self._plan_and_save(providers)
        if self._context.strict and plan.placement.fallbacks:
            plan.close()
            raise FallbackError(describe_fallbacks(plan.placement.fallbacks))
        return plan

    def refine(
        self,
        providers: ProviderList,
        excluded: frozenset[str],
        variant: Variant,
        moves: tuple[Move, ...],
    ) -> tuple[Planner, Graph]:
        """A planner, and the graph as providers first see it, for planning its parts alone."""
        with providers.lock:
            return self._load().refine(providers, excluded, variant, moves)

    def cached_moves(self, providers: ProviderList) -> CachedMoves | None:
        from epkit._artifacts.move_cache import CachedMoves  # Few sessions need it.

        cache, file = self._context.cache, self._file
        if cache is None or not isinstance(file, ModelFile) or self._context.checks_providers:
            return None
        return CachedMoves(cache, file, self._constraints, providers)

    def outputs(self, plan: Plan) -> list[Slot]:
        """The outputs as users should see them: as declared, and completed by inference."""
        interface = self.interface if self._planner is None else self._planner.interface_of(plan)
        return interface.outputs

    def _plan_and_save(self, providers: ProviderList) -> Plan:
        planner = self._load()
        if self._store.interface is None and self.interface is not planner.interface:
            self._set_interface(planner.interface)  # The store has discarded what it had.
        plan = planner.plan(providers, frozenset(), PLAIN)
        try:
            self._store.save(plan, planner.interface_of(plan), providers)
        except BaseException:
            plan.close()
            raise
        return plan

    def _set_interface(self, interface: Interface) -> None:
        self.interface = interface
        self.signature = Signature(interface)
        self.name = self._file.path or interface.metadata.graph_name

    def _load(self) -> ModelPlanner:
        with self._lock:
            if self._planner is None:
                planner, stored = self._new_planner(), self._store.interface
                if stored is not None and not stored.has_names_of(planner.interface):
                    raise InvalidModel("the stored inputs and outputs are not those of the model")
                self._planner = planner
            return self._planner

    def _new_planner(self) -> ModelPlanner:
        from epkit._planning.model_planner import ModelPlanner  # Slow: it imports onnx.

        context, loaded = self._context, self._file.load()
        caches = list(self._store.executable_caches)
        if context.cache is not None:
            caches.append(PartitionCache(context.cache, loaded.path or loaded.metadata.graph_name))
        stand_in = None
        if context.checks_providers:
            from epkit._runtime.checked import CheckedExecutable  # Few sessions need it.

            stand_in = functools.partial(CheckedExecutable, loaded.functions)
        return ModelPlanner(
            loaded,
            self._constraints,
            Compiler(context.diagnostics, caches, stand_in=stand_in),
            strict=context.strict,
            max_specializations=context.max_specializations,
        )

    def _close(self) -> None:
        self._store.close()
        self._file.close()
        del self._store, self._file, self._planner  # A closed session holds no weights.


def open_model(
    given: ModelSource,
    contents: str | bytes | None,
    edit: Edit | None,
    requests: Requests,
    context: SessionContext,
) -> Model:
    """Open what a user passed as a model. `contents` is what `as_path_or_bytes` made of it."""
    constraints, diagnostics = context.constraints, context.diagnostics
    if contents is None:
        if edit is not None:
            raise InvalidModel(
                "to get other weights or a seed, a model must be a path, bytes or an "
                f"onnx.ModelProto of up to 2 GiB, not this {type(given).__name__}"
            )
        return Model(ModelMessage(given), NoPlanStore(), constraints, context)
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(contextlib.closing(ModelFile.of(contents)))
        compiled = None
        if file.is_compiled_file():
            file.close()
            compiled = on_error.enter_context(contextlib.closing(CompiledFile(contents)))
            file, constraints = compiled.source, compiled.constraints | constraints
        if edit is not None:
            file = on_error.enter_context(contextlib.closing(edit(file)))
        store: PlanStore
        if compiled is not None:
            store = CompiledPlan(compiled, file, constraints, diagnostics)
        elif context.cache is not None and is_cacheable(given, file):
            store = CachedPlan(
                context.cache, file, requests, constraints, context.settings, diagnostics
            )
        else:
            store = NoPlanStore()
        on_error.pop_all()
    return Model(file, store, constraints, context)
