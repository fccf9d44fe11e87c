"""Serving the runs of one model on one list of providers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any

from epkit._events import core_logger
from epkit._lease import Lease
from epkit._planning.interface import PLAIN
from epkit._planning.placement import Fallback, PartitionTiming, Placement
from epkit._planning.plan import Plan
from epkit._plugins.provider_list import ProviderList
from epkit._plugins.requests import Requests
from epkit._runtime.bound_outputs import NO_TARGETS, describe_undefined_state
from epkit._runtime.context import SessionContext
from epkit._runtime.execution import Run, next_run_id
from epkit._runtime.fast_path import FastPath, make_fast_path, no_fast_path
from epkit._runtime.memory import OnDevice, adopt, copy_value
from epkit._runtime.model import Model
from epkit._runtime.padding import padded_inputs, run_padded
from epkit._runtime.plans import Plans
from epkit._runtime.retry import Backoff, exiting
from epkit._runtime.routing import Route, Router
from epkit._runtime.signature import Request
from epkit._runtime.statistics import Statistics
from epkit._runtime.thrashing import ThrashingWatch
from epkit.errors import (
    Cancelled,
    DeviceError,
    DeviceRestarted,
    Error,
    FallbackError,
    OutOfRange,
    SessionClosed,
)
from epkit.sdk import RunContext
from epkit_graph.support.interruptions import reraise_interruption


class Engine:
    """Runs requests, fails over when a device fails, and comes back when it works again.

    Attributes:
        lease: Held by each run. Retiring it closes the executables and then the providers.
        fast_path: To be tried before `run`. It takes the lease by itself.
    """

    def __init__(self, model: Model, requests: Requests, context: SessionContext) -> None:
        self._model = model
        self._context = context
        self._thrashing = ThrashingWatch(
            context.max_specializations, model.padding.bucketed if model.padding else ()
        )
        self.fast_path: FastPath = no_fast_path
        with contextlib.ExitStack() as resources:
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
            plans = Plans(model, self.providers, moves or ())
            self._router = Router(plans, self.providers, context, self._renew_fast_path)
            self._search: Backoff | None = None
            if context.seeks_fastest and moves is None:
                self._search = Backoff(context.retry_delay, context.max_retry_delay)
            self._resources = resources.pop_all()
        self.lease = Lease(self._close)
        try:
            self.outputs = model.outputs(self._router.start())
            self._router.warnings.warn(self.placement.fallbacks)
        except BaseException:
            self.lease.retire()
            raise

    @property
    def placement(self) -> Placement:
        return self._router.route.placement

    def adopt(self, foreign: object) -> OnDevice | None:
        with contextlib.suppress(DeviceError):
            self._router.reopen(frozenset())  # Else the feed is refused before a run reopens it.
        adopted = (adopt(provider, foreign) for provider in self.providers.opened())
        return next(filter(None, adopted), None)

    def run(
        self,
        request: Request,
        cancel_flag: bytearray | None,
        config: Mapping[str, str] | None,
        failure: DeviceError | None,
    ) -> list[Any]:
        """Serve a request, with the lease held. `failure` is the fast path's error, if any."""
        if (rules := self._model.padding) is None:
            return self._serve(request, cancel_flag, config, failure)
        serve = functools.partial(
            self._serve, cancel_flag=cancel_flag, config=config, failure=failure
        )
        return run_padded(rules, self._model.signature, request, serve)

    def _serve(
        self,
        request: Request,
        cancel_flag: bytearray | None,
        config: Mapping[str, str] | None,
        failure: DeviceError | None,
    ) -> list[Any]:
        diagnostics, statistics = self._context.diagnostics, self._context.statistics
        context = RunContext(next_run_id(), diagnostics.profiling)
        if cancel_flag is not None:
            context.cancel_flag = cancel_flag
        if config:
            context.config = config
        start = perf_counter_ns()
        try:
            results, route, run = self._run_with_failover(request, context, failure)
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
        router = self._router
        if fallbacks:
            router.warnings.warn(fallbacks)
        if placements:
            self._thrashing.note(run.new_plans, self._model.signature, request)
        for name in router.route.excluded:
            if router.may_recover(name):
                router.backoffs[name].start_if_due(functools.partial(self._trial, name, request))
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

        route = self._router.route
        moves = route.placement.moves
        planner, graph = self._model.refine(self.providers, route.excluded, request.variant, moves)
        stopwatch = Stopwatch(self._context.diagnostics, lambda: False)
        rules, signature = self._model.padding, self._model.signature
        inputs = request.inputs if rules is None else padded_inputs(rules, signature, request)
        contenders = self.providers.rivals[:-1]
        return time_partitions(planner, graph, route.placement, inputs, stopwatch, contenders)

    def _run_with_failover(
        self, request: Request, context: RunContext, failure: DeviceError | None
    ) -> tuple[list[Any], Route, Run]:
        """The results, with the route and the attempt that gave them."""
        overwritten: dict[str, bool] = {}
        passed_over: dict[str, Fallback] = {}
        try:
            if failure is not None:
                passed_over = self._fail_over(failure, frozenset(), request, context.run_id)
            while True:
                route = self._router.route
                if passed_over:
                    route = Route(route.failovers | passed_over, route.placement)
                run = Run(context, self._context.diagnostics, self._context.statistics, overwritten)
                try:
                    return self._attempt(run, route.excluded, request), route, run
                except DeviceError as error:
                    reraise_interruption()
                    passed_over |= self._fail_over(error, route.excluded, request, context.run_id)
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
        self._router.reopen(excluded)
        while True:
            plans = self._router.plans
            with plans.lease as is_open:
                if not is_open:  # Other plans have just taken their place.
                    continue
                if request.variant == PLAIN:
                    outputs = run.execute(plans.ordinary(excluded), request.inputs, request.targets)
                else:
                    with plans.variant(excluded, request.variant) as plan:
                        self._router.warnings.warn(plan.placement.fallbacks)
                        outputs = run.execute(plan, request.inputs, request.targets)
                return run.deliver(outputs, request)

    def _fail_over(
        self, error: DeviceError, tried_without: frozenset[str], request: Request, run_id: int
    ) -> dict[str, Fallback]:
        """Prepare to do without the provider that failed, or raise.

        Gives the provider if it is to be passed over for this run alone.
        """
        if error.provider in tried_without or _lost_a_feed(error, request):
            cause = f"{error.cause}; the run cannot be redone, because a feed lives on that device"
            raise type(error)(cause, provider=error.provider) from error
        if isinstance(error, OutOfRange):
            return self._router.pass_over(error, tried_without)
        self._router.fail_over(error, run_id)
        return {}

    def _renew_fast_path(self, plan: Plan) -> None:
        model, router = self._model, self._router
        failovers = router.route.failovers
        # Only `run` pads feeds, and starts trials and searches.
        may_search = self._search is not None and not failovers
        if model.padding or may_search or any(map(router.may_recover, failovers)):
            self.fast_path = no_fast_path
        else:
            in_force = tuple(failovers.values())
            self.fast_path = make_fast_path(
                plan, in_force, model.signature, router.plans.lease, self.lease, self._context
            )

    def _trial(self, name: str, request: Request) -> Callable[[], None]:
        return functools.partial(self._try_again, name, _copy(request))

    def _try_again(self, name: str, request: Request) -> None:
        with self.lease as is_open:
            if is_open and self._recover(name, request):
                core_logger.info("provider %r works again, and takes over", name)
                self._context.diagnostics.recovered(name)
                self._router.announce()

    def _recover(self, name: str, request: Request) -> bool:
        """Run the request with the provider, and put that back on the route if the run succeeds."""
        try:
            run = Run(RunContext(next_run_id()), self._context.diagnostics, Statistics(), {})
            self._attempt(run, self._router.route.excluded - {name}, request)
            self._router.take_back(name)
        except Exception as error:
            core_logger.info("provider %r does not work yet: %s", name, error)
            self._router.backoffs[name].failed()
            return False
        return True

    def _seek_fastest(self, request: Request) -> None:
        """Measure, and swap. A failure leaves the list's order; a device gets another chance."""
        from epkit._runtime.fastest import Search
        from epkit._runtime.timing import Stopwatch

        search, diagnostics = self._search, self._context.diagnostics
        stopwatch = Stopwatch(diagnostics, lambda: self.lease.retired or exiting.is_set())
        serving = self._router.plans
        with self.lease as is_open, serving.lease as is_current:
            if not (is_open and is_current) or search is None:
                return
            try:
                plans = Search(self._model, self.providers, request, stopwatch).run()
                self._settle_on(plans, serving)
            except Cancelled:
                return
            except DeviceError as error:
                core_logger.info("measuring the placements must wait: %s", error)
                search.failed()
                return
            except Exception as error:
                core_logger.warning("the list's order stays, since measuring failed: %s", error)
                with self.providers.lock:
                    self._settle_on(self._router.plans, self._router.plans)
                return
            if self._cached_moves is not None:
                self._cached_moves.save(plans.moves)
            core_logger.info("the fastest placement is %s", self.placement.counts)
            diagnostics.changed()

    def _settle_on(self, plans: Plans, serving: Plans) -> None:
        """End the search. `plans` take over from `serving` if they differ, and else are closed."""
        router = self._router
        with self.providers.lock:
            kept, closed = (plans, serving) if plans.moves else (serving, plans)
            try:
                if router.plans is not serving:
                    raise DeviceError("a device has restarted meanwhile")
                kept.ordinary(router.route.excluded)
            except BaseException:
                plans.lease.retire()
                raise
            self._search = None
            router.serve_from(kept)
        if closed is not kept:
            closed.lease.retire()

    def _close(self) -> None:
        self.fast_path = no_fast_path
        self._router.plans.afterwards.push(self._resources)
        self._router.plans.lease.retire()


def _copy(request: Request) -> Request:
    """The request for use in a trial, after the caller has reused its feeds and buffers."""
    # A feed on a device is not copied, since that would delay the user's run.
    inputs = [each if isinstance(each, OnDevice) else copy_value(each) for each in request.inputs]
    return request._replace(inputs=inputs, may_stay=(), targets=NO_TARGETS)


def _lost_a_feed(error: DeviceError, request: Request) -> bool:
    """A tensor from before a restart is no reason to leave a device that may work again."""
    locations = (value.location for value in request.inputs if isinstance(value, OnDevice))
    return isinstance(error, DeviceRestarted) and any(each.has_restarted for each in locations)
