"""One model on one list of providers: its plans, and which of them serves now."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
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
from epkit._runtime.memory import OnDevice, adopt, copy_value
from epkit._runtime.model import Model
from epkit._runtime.padding import padded_inputs, run_padded
from epkit._runtime.plans import Plans
from epkit._runtime.retry import Backoff, exiting
from epkit._runtime.signature import Request
from epkit._runtime.statistics import Statistics
from epkit._runtime.thrashing import ThrashingWatch
from epkit.errors import (
    Cancelled,
    DeviceError,
    DeviceLost,
    DeviceRestarted,
    Error,
    FallbackError,
    OutOfRange,
    SessionClosed,
)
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
            self._moves = moves or ()
            self._plans = Plans(model, self.providers, self._moves)
            self._search: Backoff | None = None
            if context.seeks_fastest and moves is None:
                self._search = Backoff(context.retry_delay, context.max_retry_delay)
            self._resources = resources.pop_all()
        self.lease = Lease(self._close)
        try:
            self._unusable = unusable_fallbacks(self.providers, self.providers.first)
            self._start()
        except BaseException:
            self.lease.retire()
            raise

    @property
    def placement(self) -> Placement:
        return self._route.placement

    def adopt(self, foreign: object) -> OnDevice | None:
        with contextlib.suppress(DeviceError):
            self._reopen(frozenset())  # Else the feed is refused, and no run would get that far.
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
        if fallbacks:
            self._warnings.warn(fallbacks)
        if placements:
            self._thrashing.note(run.new_plans, self._model.signature, request)
        for name in self._route.excluded:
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
        self, request: Request, context: RunContext, failure: DeviceError | None
    ) -> tuple[list[Any], _Route, Run]:
        """The results, with the route and the attempt that gave them."""
        overwritten: dict[str, bool] = {}
        passed_over: dict[str, Fallback] = {}
        try:
            if failure is not None:
                passed_over = self._fail_over(failure, frozenset(), request, context.run_id)
            while True:
                route = self._route
                if passed_over:
                    route = _Route(route.failovers | passed_over, route.placement)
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
        self._reopen(excluded)
        while True:
            plans = self._plans
            with plans.lease as is_open:
                if not is_open:  # Other plans have just taken their place.
                    continue
                if request.variant == PLAIN:
                    outputs = run.execute(plans.ordinary(excluded), request.inputs, request.targets)
                else:
                    with plans.variant(excluded, request.variant) as plan:
                        self._warnings.warn(plan.placement.fallbacks)
                        outputs = run.execute(plan, request.inputs, request.targets)
                return run.deliver(outputs, request)

    def _reopen(self, excluded: frozenset[str]) -> None:
        """Open the devices that have restarted anew, and drop the plans that were on them."""
        if not self.providers.restarted(excluded):
            return
        with self.providers.lock:
            for provider in self.providers.restarted(excluded):
                self.providers.reopen(provider)
                core_logger.info("provider %r has opened its device anew", provider.name)
                stale, self._plans = self._plans, self._plans.successor(provider.name)
                stale.afterwards.callback(provider.lease.retire)
                stale.lease.retire()
            self._switch(self._route.failovers)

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
        # Only `run` pads feeds, and starts trials and searches.
        may_search = self._search is not None and not failovers
        if self._model.padding or may_search or any(map(self._may_recover, failovers)):
            self.fast_path = no_fast_path
        else:
            self.fast_path = make_fast_path(
                plan, in_force, self._model.signature, self._plans.lease, self.lease, context
            )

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
            return self._pass_over(error, tried_without)
        with self.providers.lock:
            if error.provider in self._route.excluded:  # Another thread met the failure first.
                return {}
            failovers = self._reroute(error, run_id)
        self._context.diagnostics.changed()
        self._warnings.warn([*failovers, *self._fallbacks_besides_failovers()])
        return {}

    def _pass_over(self, error: OutOfRange, excluded: frozenset[str]) -> dict[str, Fallback]:
        name = self._name_to_leave(error)
        try:
            with self.providers.lock:
                plan = self._plans.ordinary(excluded | {name})
            unexpected = plan.placement.fallbacks
        except DeviceError:  # The run will meet that failure too.
            reraise_interruption()
            unexpected = ()
        except Error as obstacle:
            raise _with_no_way_out(error, obstacle) from error
        fallback = _describe_failover(name, error)
        self._context.statistics.counters[name].failovers += 1
        self._context.diagnostics.fallback(str(fallback))
        self._warnings.warn([fallback, *unexpected])
        return {name: fallback}

    def _name_to_leave(self, error: DeviceError) -> str:
        """The provider that failed. Raises if the session may not do without it."""
        name = error.provider
        if not self._context.fails_over or name is None or name not in self.providers.names:
            raise error
        if self._context.strict:
            what = "cannot compute this run" if isinstance(error, OutOfRange) else "failed"
            remedy = "create the session without strict=True to let it fail over"
            raise FallbackError(
                f"its device {what}: {error.cause}. Remedy: {remedy}.",
                node=error.node,
                provider=name,
            ) from error
        return name

    def _reroute(self, first: DeviceError, run_id: int | None) -> list[Fallback]:
        """Switch to a plan without that provider, nor any other that fails while it is made."""
        context, error = self._context, first
        errors: dict[str, DeviceError] = {}
        while True:
            if (name := self._name_to_leave(error)) in errors:
                raise error
            errors[name] = error
            failovers = {name: _describe_failover(name, each) for name, each in errors.items()}
            try:
                self._switch(self._route.failovers | failovers)
                break
            except DeviceError as another:
                reraise_interruption()
                error = another
            except Error as obstacle:
                raise _with_no_way_out(first, obstacle) from first

        for name, error in errors.items():
            context.statistics.counters[name].failovers += 1
            lost = isinstance(error, DeviceLost)
            context.diagnostics.failover(
                name, error.cause, run_id=run_id, to=self.placement.counts, lost=lost
            )
        return list(failovers.values())

    def _may_recover(self, name: str) -> bool:
        provider = self.providers.get(name)
        return provider is not None and provider.plugin.loss_of(provider.device) is None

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
        serving = self._plans
        with self.lease as is_open, serving.lease as is_current:
            if not (is_open and is_current) or search is None:
                return
            try:
                plans, moves = Search(self._model, self.providers, request, stopwatch).run()
                self._settle_on(plans, moves, serving)
            except Cancelled:
                return
            except DeviceError as error:
                core_logger.info("measuring the placements must wait: %s", error)
                search.failed()
                return
            except Exception as error:
                core_logger.warning("the list's order stays, since measuring failed: %s", error)
                with self.providers.lock:
                    self._settle_on(self._plans, (), self._plans)
                return
            if self._cached_moves is not None:
                self._cached_moves.save(moves)
            core_logger.info("the fastest placement is %s", self.placement.counts)
            diagnostics.changed()

    def _settle_on(self, plans: Plans, moves: tuple[Move, ...], serving: Plans) -> None:
        """End the search. `plans` take over from `serving` if they differ, and else are closed."""
        with self.providers.lock:
            kept, closed = (plans, self._plans) if moves else (self._plans, plans)
            try:
                if self._plans is not serving:
                    raise DeviceError("a device has restarted meanwhile")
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

    def _close(self) -> None:
        self.fast_path = no_fast_path
        self._plans.afterwards.push(self._resources)
        self._plans.lease.retire()


def _copy(request: Request) -> Request:
    """The request for use in a trial, after the caller has reused its feeds and buffers."""
    # A feed on a device is not copied, since that would delay the user's run.
    inputs = [each if isinstance(each, OnDevice) else copy_value(each) for each in request.inputs]
    return request._replace(inputs=inputs, may_stay=(), targets=NO_TARGETS)


def _lost_a_feed(error: DeviceError, request: Request) -> bool:
    """A tensor from before a restart is no reason to leave a device that may work again."""
    locations = (value.location for value in request.inputs if isinstance(value, OnDevice))
    return isinstance(error, DeviceRestarted) and any(each.has_restarted for each in locations)


def _with_no_way_out(error: DeviceError, obstacle: Error) -> DeviceError:
    cause = f"{error.cause}; no other provider can take over ({obstacle})"
    return type(error)(cause, node=error.node, provider=error.provider)


def _describe_failover(name: str, error: DeviceError) -> Fallback:
    where = "" if error.node is None else f" at node {error.node!r}"
    if isinstance(error, OutOfRange):
        cause = f"cannot compute this run{where}, so the next providers do: {error.cause}"
        return Fallback("failover", name, cause, "none needed; it serves the runs that it can")
    if isinstance(error, DeviceLost):
        cause = f"lost its device{where}, so the next providers serve: {error.cause}"
        return Fallback("failover", name, cause, RESTART)
    cause = f"had a device failure{where}, so the next providers serve: {error.cause}"
    return Fallback("failover", name, cause, "none needed; it takes over again once it works")
