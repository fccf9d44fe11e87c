"""One model on one list of providers: its plans, and which of them serves now."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter_ns
from typing import Any

from epkit._events import core_logger
from epkit._lease import Lease
from epkit._planning.interface import PLAIN
from epkit._planning.placement import (
    Fallback,
    Move,
    PartitionTiming,
    Placement,
    describe_fallbacks,
    unusable_fallbacks,
)
from epkit._plugins.plugin import RESTART
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests
from epkit._runtime.bound_outputs import NO_TARGETS, describe_undefined_state
from epkit._runtime.context import SessionContext
from epkit._runtime.execution import Run, next_run_id
from epkit._runtime.fallback_warnings import FallbackWarnings
from epkit._runtime.fast_path import FastPath, make_fast_path, no_fast_path
from epkit._runtime.memory import OnDevice, Resident, adopt, copy_value
from epkit._runtime.model import Model
from epkit._runtime.padding import padded_inputs, run_padded
from epkit._runtime.plans import Plans
from epkit._runtime.retry import Backoff, exiting
from epkit._runtime.signature import Request
from epkit._runtime.statistics import Statistics
from epkit._runtime.thrashing import ThrashingWatch
from epkit.errors import Cancelled, DeviceError, DeviceLost, Error, FallbackError, SessionClosed
from epkit.sdk import RunContext
from epkit_graph.support.concurrency import cached_property
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption


@frozen()
class _Route:
    """The providers that have failed, and the placement without them. It is replaced whole."""

    failovers: dict[str, Fallback]
    placement: Placement

    @cached_property
    def excluded(self) -> frozenset[str]:
        return frozenset(self.failovers)


class Engine:
    """Runs requests, fails over when a device fails, and comes back when it works again.

    Attributes:
        lease: Held by each run. Retiring it closes the executables and then the providers.
        fast_path: To be tried before `run`. It takes the lease by itself.
    """

    def __init__(self, model: Model, requests: Requests, context: SessionContext) -> None:
        self._model = model
        self._context = context
        self._warnings = FallbackWarnings(context.diagnostics)
        self._thrashing = ThrashingWatch(
            context.max_specializations, model.padding.bucketed if model.padding else ()
        )
        self._backoffs: dict[str, Backoff] = {}
        self._route = _Route({}, Placement())
        self.fast_path: FastPath = no_fast_path
        resources = contextlib.ExitStack()
        self.lease = Lease(resources.close)
        try:
            if not resources.enter_context(model.lease):
                raise SessionClosed("the session is closed")
            self.providers = ProviderList(
                model.complete(requests), context.settings, context.diagnostics.profiling
            )
            resources.callback(self.providers.close)
            self._cached_moves = (
                model.cached_moves(self.providers) if context.seeks_fastest else None
            )
            moves = self._cached_moves.load() if self._cached_moves else None
            self._moves = moves or ()
            self._plans = Plans(model, self.providers, self._moves)
            self._search: Backoff | None = None
            if context.seeks_fastest and moves is None:
                self._search = Backoff(context.retry_delay, context.max_retry_delay)
            resources.callback(self._close_plans)
            self._unusable = unusable_fallbacks(self.providers, self.providers.first)
            self._start()
        except BaseException:
            self.lease.retire()
            raise

    @property
    def placement(self) -> Placement:
        return self._route.placement

    def adopt(self, foreign: object) -> OnDevice | None:
        adopted = (adopt(provider, foreign) for provider in self.providers.opened())
        return next(filter(None, adopted), None)

    def run(
        self,
        request: Request,
        cancel_flag: bytearray | None,
        failure: DeviceError | None = None,
    ) -> list[Any]:
        """Serve a request, with the lease held. `failure` is the fast path's error, if any."""
        if (rules := self._model.padding) is None:
            return self._serve(request, cancel_flag, failure)
        serve = functools.partial(self._serve, cancel_flag=cancel_flag, failure=failure)
        return run_padded(rules, self._model.signature, request, serve)

    def _serve(
        self, request: Request, cancel_flag: bytearray | None, failure: DeviceError | None
    ) -> list[Any]:
        diagnostics, statistics = self._context.diagnostics, self._context.statistics
        context = RunContext(next_run_id(), diagnostics.profiling)
        if cancel_flag is not None:
            context.cancel_flag = cancel_flag
        start = perf_counter_ns()
        try:
            if failure is not None:
                self._fail_over(failure, frozenset(), context.run_id)
            results, route, run = self._run_with_failover(request, context)
        except BaseException as error:
            if context.profiling:
                diagnostics.run(context, start, (), error)
            raise

        providers = tuple([name for name in self.providers.names if name in run.served])
        for name in providers:
            statistics.counters[name].runs += 1
        placements = tuple(run.specializations.values())
        fallbacks = [fallback for placement in placements for fallback in placement.fallbacks]
        outcome = (providers, (*route.failovers.values(), *fallbacks), placements)
        statistics.thread.last_run = (context.run_id, outcome)
        if context.profiling:
            diagnostics.run(context, start, providers)
        if fallbacks:
            self._warnings.warn(fallbacks)
        if placements:
            self._thrashing.note(run.new_plans, self._model.signature, request)
        for name in route.excluded:
            if self._may_recover(name):
                self._backoffs[name].start_if_due(functools.partial(self._trial, name, request))
        if (search := self._search) is not None and not route.excluded:
            search.start_if_due(lambda: functools.partial(self._seek_fastest, _copy(request)))
        return results

    def wait_for_placement(self, timeout: float | None) -> bool:
        if (search := self._search) is not None:
            search.wait(timeout)
        return self._search is None

    def time_partitions(self, request: Request) -> list[PartitionTiming]:
        """Call this with the lease held."""
        from epkit._runtime.timing import Stopwatch, time_partitions  # Few sessions need it.

        with self.providers.lock:
            route, moves = self._route, self._moves
        planner, graph = self._model.refine(self.providers, route.excluded, request.variant, moves)
        stopwatch = Stopwatch(self._context.diagnostics, lambda: False)
        rules, signature = self._model.padding, self._model.signature
        inputs = request.inputs if rules is None else padded_inputs(rules, signature, request)
        contenders = self.providers.rivals[:-1]
        return time_partitions(planner, graph, route.placement, inputs, stopwatch, contenders)

    def _start(self) -> None:
        if self._unusable and self._context.strict:
            raise FallbackError(describe_fallbacks(self._unusable))
        with self.providers.lock:
            try:
                self._switch({})
            except DeviceError as error:
                reraise_interruption()
                self._reroute(error, run_id=None)
            self.outputs = self._model.outputs(self._plans.ordinary(self._route.excluded))
        self._warnings.warn(self.placement.fallbacks)

    def _run_with_failover(
        self, request: Request, context: RunContext
    ) -> tuple[list[Any], _Route, Run]:
        """The results, with the route and the attempt that gave them."""
        overwritten: dict[str, bool] = {}
        try:
            while True:
                route = self._route
                run = Run(context, self._context.diagnostics, self._context.statistics, overwritten)
                try:
                    return self._attempt(run, route.excluded, request), route, run
                except DeviceError as error:
                    reraise_interruption()
                    self._fail_over(error, route.excluded, context.run_id)
                    if not all(overwritten.values()):
                        raise
        except Error as error:
            reraise_interruption()
            # An append-only cache is still good, provided that its device is.
            has_failed = isinstance(error, DeviceError | FallbackError)
            if lost := [
                name for name, can_redo in overwritten.items() if has_failed or not can_redo
            ]:
                error.cause = f"{error.cause.rstrip('.')}; {describe_undefined_state(lost)}"
            raise

    def _attempt(self, run: Run, excluded: frozenset[str], request: Request) -> list[Any]:
        run.check_cancelled()
        while True:
            plans = self._plans
            with plans.lease as is_open:
                if not is_open:  # Faster plans have just taken their place.
                    continue
                if request.variant == PLAIN:
                    outputs = run.execute(plans.ordinary(excluded), request.inputs, request.targets)
                else:
                    with plans.variant(excluded, request.variant) as plan:
                        self._warnings.warn(plan.placement.fallbacks)
                        outputs = run.execute(plan, request.inputs, request.targets)
                return run.deliver(outputs, request)

    def _switch(self, failovers: dict[str, Fallback]) -> None:
        """Serve without these providers from now on. Nothing changes if that cannot be planned."""
        context, plan = self._context, self._plans.ordinary(frozenset(failovers))
        in_force = tuple(failovers.values())
        fallbacks = (*self._unusable, *in_force, *plan.placement.fallbacks)
        for name in failovers.keys() - self._route.excluded:
            backoff = Backoff(context.retry_delay, context.max_retry_delay)
            self._backoffs.setdefault(name, backoff).failed()
        placement = replace(plan.placement, fallbacks=fallbacks, moves=self._moves)
        self._route = _Route(failovers, placement)
        # Only `run` pads feeds, starts trials, and lets plans be swapped.
        if self._model.padding or self._search or any(map(self._may_recover, failovers)):
            self.fast_path = no_fast_path
        else:
            self.fast_path = make_fast_path(
                plan, in_force, self._model.signature, self.lease, context
            )

    def _fail_over(self, error: DeviceError, tried_without: frozenset[str], run_id: int) -> None:
        """Switch to a route without the provider that failed, or raise."""
        if error.provider in tried_without:
            cause = f"{error.cause}; the run cannot be redone, because a feed lives on that device"
            raise type(error)(cause, provider=error.provider) from error
        with self.providers.lock:
            if error.provider in self._route.excluded:  # Another thread met the failure first.
                return
            failovers = self._reroute(error, run_id)
        self._context.diagnostics.changed()
        self._warnings.warn([*failovers, *self._fallbacks_besides_failovers()])

    def _reroute(self, first: DeviceError, run_id: int | None) -> list[Fallback]:
        """Switch to a plan without that provider, nor any other that fails while it is made."""
        context, error = self._context, first
        errors: dict[str, DeviceError] = {}
        while True:
            name = error.provider
            if (
                not context.fails_over
                or name is None
                or name not in self.providers.names
                or name in errors
            ):
                raise error
            if context.strict:
                remedy = "create the session without strict=True to let it fail over"
                raise FallbackError(
                    f"its device failed: {error.cause}. Remedy: {remedy}.",
                    node=error.node,
                    provider=name,
                ) from error
            errors[name] = error
            failovers = {name: _describe_failover(name, each) for name, each in errors.items()}
            try:
                self._switch(self._route.failovers | failovers)
                break
            except DeviceError as another:
                reraise_interruption()
                error = another
            except Error as obstacle:
                cause = f"{first.cause}; no other provider can take over ({obstacle})"
                raise type(first)(cause, node=first.node, provider=first.provider) from first

        for name, error in errors.items():
            context.statistics.counters[name].failovers += 1
            lost = isinstance(error, DeviceLost)
            context.diagnostics.failover(
                name, error.cause, run_id=run_id, to=self.placement.counts, lost=lost
            )
        return list(failovers.values())

    def _may_recover(self, name: str) -> bool:
        provider = self.providers.get(name)
        return provider is not None and provider.device_state.loss is None

    def _trial(self, name: str, request: Request) -> Callable[[], None]:
        return functools.partial(self._try_again, name, _copy(request))

    def _try_again(self, name: str, request: Request) -> None:
        with self.lease as is_open:
            if is_open and self._recover(name, request):
                core_logger.info("provider %r works again, and takes over", name)
                self._context.diagnostics.recovered(name)
                self._context.diagnostics.changed()
                self._warnings.warn(self._fallbacks_besides_failovers())

    def _recover(self, name: str, request: Request) -> bool:
        """Run the request with the provider, and put that back on the route if the run succeeds."""
        try:
            run = Run(RunContext(next_run_id()), self._context.diagnostics, Statistics(), {})
            self._attempt(run, self._route.excluded - {name}, request)
            with self.providers.lock:
                self._backoffs[name].recovered()
                self._switch({n: each for n, each in self._route.failovers.items() if n != name})
        except Exception as error:
            core_logger.info("provider %r does not work yet: %s", name, error)
            self._backoffs[name].failed()
            return False
        return True

    def _seek_fastest(self, request: Request) -> None:
        """Measure, and swap. A failure leaves the list's order; a device gets another chance."""
        from epkit._runtime.fastest import Search
        from epkit._runtime.timing import Stopwatch

        search, diagnostics = self._search, self._context.diagnostics
        stopwatch = Stopwatch(diagnostics, lambda: self.lease.retired or exiting.is_set())
        with self.lease as is_open:
            if not is_open or search is None:
                return
            try:
                plans, moves = Search(self._model, self.providers, request, stopwatch).run()
                self._settle_on(plans, moves)
            except Cancelled:
                return
            except DeviceError as error:
                core_logger.info("measuring the placements must wait: %s", error)
                search.failed()
                return
            except Exception as error:
                core_logger.warning("the list's order stays, since measuring failed: %s", error)
                self._settle_on(self._plans, ())
                return
            if self._cached_moves is not None:
                self._cached_moves.save(moves)
            core_logger.info("the fastest placement is %s", self.placement.counts)
            diagnostics.changed()

    def _settle_on(self, plans: Plans, moves: tuple[Move, ...]) -> None:
        """End the search. `plans` serve from now on if they differ, and else they are closed."""
        with self.providers.lock:
            kept, closed = (plans, self._plans) if moves else (self._plans, plans)
            try:
                kept.ordinary(self._route.excluded)
            except BaseException:
                plans.lease.retire()
                raise
            self._plans, self._moves, self._search = kept, moves, None
            self._switch(self._route.failovers)
        if closed is not kept:
            closed.lease.retire()

    def _fallbacks_besides_failovers(self) -> list[Fallback]:
        return [each for each in self.placement.fallbacks if each.kind != "failover"]

    def _close_plans(self) -> None:
        self.fast_path = no_fast_path
        self._plans.lease.retire()


def _copy(request: Request) -> Request:
    """The request for use in a trial, after the caller has reused its feeds and buffers."""
    inputs = list(_host_copies(request.inputs))
    return request._replace(inputs=inputs, may_stay=(), targets=NO_TARGETS)


def _host_copies(inputs: Iterable[Any]) -> Iterable[Any]:
    """A feed that is only on a device is not copied, since that would delay the user's run."""
    for value in inputs:
        if isinstance(value, Resident) and value.host is None:
            yield value
        else:
            yield copy_value(value.host if isinstance(value, Resident) else value)


def _describe_failover(name: str, error: DeviceError) -> Fallback:
    where = "" if error.node is None else f" at node {error.node!r}"
    if isinstance(error, DeviceLost):
        cause = f"lost its device{where}, so the next providers serve: {error.cause}"
        return Fallback("failover", name, cause, RESTART)
    cause = f"had a device failure{where}, so the next providers serve: {error.cause}"
    return Fallback("failover", name, cause, "none needed; it takes over again once it works")
