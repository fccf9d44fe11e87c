"""One model on one list of providers: its plans, and which of them serves now."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from epkit._events import SessionDiagnostics, core_logger
from epkit._lease import Lease
from epkit._planning.placement import Fallback, Placement, describe_fallbacks, unusable_fallbacks
from epkit._planning.plan import Plan, PlanCache
from epkit._plugins.lineup import Lineup
from epkit._plugins.plugin import RESTART
from epkit._plugins.requests import Requests
from epkit._session.execution import Run, next_run_id
from epkit._session.memory import OnDevice, Resident, copy_value
from epkit._session.notices import Notices
from epkit._session.options import RunOptions, SessionOptions, settings_of
from epkit._session.records import Ledger
from epkit._session.retry import Backoff
from epkit._session.shortcut import Shortcut, make_shortcut, no_shortcut
from epkit._session.signature import PLAIN, Request
from epkit._session.values import adopt
from epkit.errors import DeviceError, DeviceLost, Error, FallbackError
from epkit.sdk import RunContext
from epkit_graph.support.concurrency import cached_property
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption

if TYPE_CHECKING:
    from epkit._session.opening import AnySource

MAX_VARIANTS = 8
"""How many plans are kept for runs that override initializers or fetch inner values."""


@dataclass(eq=False, repr=False)
class Shared:
    """What the engines of a session have in common."""

    source: AnySource
    options: SessionOptions
    strict: bool
    fails_over: bool
    ledger: Ledger
    diagnostics: SessionDiagnostics


@frozen()
class _Route:
    """The providers to do without, each with its failover. Replaced whole, between runs."""

    failovers: dict[str, Fallback]
    placement: Placement

    @cached_property
    def excluded(self) -> frozenset[str]:
        return frozenset(self.failovers)


class Engine:
    """Runs requests, fails over when a device fails, and comes back when it works again.

    Attributes:
        lease: Held by each run. Retiring it closes the executables and then the providers.
        shortcut: To be tried before `run`. It takes the lease by itself.
    """

    def __init__(self, shared: Shared, requests: Requests) -> None:
        """The caller holds the lease of the source, which becomes this engine's to release."""
        self._shared = shared
        self._notices = Notices(shared.diagnostics)
        self._plans: dict[frozenset[str], Plan] = {}
        self._backoffs: dict[str, Backoff] = {}
        self._route = _Route({}, Placement())
        self.shortcut: Shortcut = no_shortcut
        self.lease = Lease(self._close)
        try:
            self.lineup = Lineup(
                requests, settings_of(shared.options), shared.diagnostics.profiling
            )
        except BaseException:
            shared.source.lease.release()
            raise
        self._variants = PlanCache(MAX_VARIANTS, self.lineup.lock)
        self._unusable = unusable_fallbacks(self.lineup, self.lineup.first)
        try:
            self._start()
        except BaseException:
            self.lease.retire()
            raise

    @property
    def placement(self) -> Placement:
        return self._route.placement

    def adopt(self, foreign: object) -> OnDevice | None:
        adopted = (adopt(provider, foreign) for provider in self.lineup.opened())
        return next(filter(None, adopted), None)

    def run(
        self,
        request: Request,
        options: RunOptions | None,
        may_stay: Container[str],
        failure: DeviceError | None = None,
    ) -> list[Any]:
        """Serve a request, with the lease held. `failure` is what the shortcut met, if anything."""
        diagnostics, ledger = self._shared.diagnostics, self._shared.ledger
        context = RunContext(next_run_id(), diagnostics.profiling)
        if options is not None:
            context.cancel_flag = options._cancel_flag
        start = monotonic_ns()
        try:
            if failure is not None:
                self._fail_over(failure, frozenset(), context.run_id)
            while True:
                route, run = self._route, Run(context, diagnostics, ledger)
                try:
                    results = self._attempt(run, route.excluded, request, may_stay)
                    break
                except DeviceError as error:
                    reraise_interruption()
                    self._fail_over(error, route.excluded, context.run_id)
        except BaseException as error:
            if context.profiling:
                diagnostics.run(context, start, (), error)
            raise

        providers = tuple([name for name in self.lineup.names if name in run.served])
        for name in providers:
            ledger.tallies[name].runs += 1
        placements = tuple(run.specializations.values())
        fallbacks = [fallback for placement in placements for fallback in placement.fallbacks]
        outcome = (providers, (*route.failovers.values(), *fallbacks), placements)
        ledger.thread.last_run = (context.run_id, outcome)
        if context.profiling:
            diagnostics.run(context, start, providers)
        if fallbacks:
            self._notices.warn(fallbacks)
        for name in route.excluded:
            if self._may_recover(name):
                self._backoffs[name].start_if_due(functools.partial(self._trial, name, request))
        return results

    def _start(self) -> None:
        if self._unusable and self._shared.strict:
            raise FallbackError(describe_fallbacks(self._unusable))
        with self.lineup.lock:
            try:
                self._switch({})
            except DeviceError as error:
                reraise_interruption()
                self._reroute(error, run_id=None)
            self.outputs = self._shared.source.outputs(self._plan(self._route.excluded))
        self._notices.warn(self.placement.fallbacks)

    def _attempt(
        self, run: Run, excluded: frozenset[str], request: Request, may_stay: Container[str]
    ) -> list[Any]:
        run.check_cancelled()
        if request.variant == PLAIN:
            outputs = run.execute(self._plan(excluded), request.inputs)
        else:
            make = functools.partial(
                self._shared.source.plan, self.lineup, excluded, request.variant
            )
            with self._variants.use((excluded, request.variant), make) as plan:
                self._notices.warn(plan.placement.fallbacks)
                outputs = run.execute(plan, request.inputs)
        results = [outputs[position] for position in request.positions]
        return run.deliver(results, request.names, request.inputs, may_stay)

    def _plan(self, excluded: frozenset[str]) -> Plan:
        """The plan for the model as it stands. It is kept, so going back and forth is free."""
        if excluded not in self._plans:
            with self.lineup.lock:
                if excluded not in self._plans:
                    self._plans[excluded] = self._shared.source.plan(self.lineup, excluded, PLAIN)
        return self._plans[excluded]

    def _switch(self, failovers: dict[str, Fallback]) -> None:
        """Serve without these providers from now on. Nothing changes if that cannot be planned."""
        shared, plan = self._shared, self._plan(frozenset(failovers))
        in_force = tuple(failovers.values())
        fallbacks = (*self._unusable, *in_force, *plan.placement.fallbacks)
        for name in failovers.keys() - self._route.excluded:
            backoff = Backoff(shared.options.retry_delay, shared.options.max_retry_delay)
            self._backoffs.setdefault(name, backoff).failed()
        self._route = _Route(failovers, replace(plan.placement, fallbacks=fallbacks))
        if any(map(self._may_recover, failovers)):
            self.shortcut = no_shortcut  # Only `run` starts trials.
        else:
            self.shortcut = make_shortcut(
                plan,
                in_force,
                shared.source.signature,
                self.lease,
                shared.ledger,
                shared.diagnostics,
            )

    def _fail_over(self, error: DeviceError, tried_without: frozenset[str], run_id: int) -> None:
        """See that the route avoids the provider that failed, or raise."""
        if error.provider in tried_without:
            cause = f"{error.cause}; the run cannot be redone, because a feed lives on that device"
            raise type(error)(cause, provider=error.provider) from error
        with self.lineup.lock:
            if error.provider in self._route.excluded:  # Another thread met the failure first.
                return
            failovers = self._reroute(error, run_id)
        self._shared.diagnostics.changed()
        others = [each for each in self.placement.fallbacks if each.kind != "failover"]
        self._notices.warn([*failovers, *others])

    def _reroute(self, first: DeviceError, run_id: int | None) -> list[Fallback]:
        """Switch to a plan without that provider, nor any other that fails while it is made."""
        shared, error = self._shared, first
        errors: dict[str, DeviceError] = {}
        while True:
            name = error.provider
            if (
                not shared.fails_over
                or name is None
                or name not in self.lineup.names
                or name in errors
            ):
                raise error
            if shared.strict:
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
            shared.ledger.tallies[name].failovers += 1
            lost = isinstance(error, DeviceLost)
            shared.diagnostics.failover(
                name, error.cause, run_id=run_id, to=self.placement.counts, lost=lost
            )
        return list(failovers.values())

    def _may_recover(self, name: str) -> bool:
        provider = self.lineup.get(name)
        return provider is not None and provider.device_state.loss is None

    def _trial(self, name: str, request: Request) -> Callable[[], None]:
        """A trial of the provider on a copy of the request, whose feeds the caller may reuse."""
        copied = request._replace(inputs=list(_host_copies(request.inputs)))
        return functools.partial(self._try_again, name, copied)

    def _try_again(self, name: str, request: Request) -> None:
        if not self.lease.acquire():
            return
        diagnostics = self._shared.diagnostics
        try:
            run = Run(RunContext(next_run_id()), diagnostics, Ledger())
            self._attempt(run, self._route.excluded - {name}, request, may_stay=())
            with self.lineup.lock:
                self._backoffs[name].recovered()
                self._switch({n: each for n, each in self._route.failovers.items() if n != name})
        except Exception as error:
            core_logger.info("provider %r does not work yet: %s", name, error)
            self._backoffs[name].failed()
        else:
            core_logger.info("provider %r works again, and takes over", name)
            diagnostics.recovered(name)
            diagnostics.changed()
            self._notices.warn(each for each in self.placement.fallbacks if each.kind != "failover")
        finally:
            self.lease.release()

    def _close(self) -> None:
        self.shortcut = no_shortcut
        self._variants.close()
        while self._plans:
            self._plans.popitem()[1].close()
        self.lineup.close()
        self._shared.source.lease.release()


def _host_copies(inputs: Iterable[Any]) -> Iterable[Any]:
    """A feed that is only on a device is shared: waiting for it is not the request's business."""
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
