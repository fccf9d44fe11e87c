"""Which plans serve a session now, and without which providers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from epkit._events import core_logger
from epkit._planning.placement import Fallback, Placement, describe_fallbacks, unusable_fallbacks
from epkit._planning.plan import Plan
from epkit._plugins.plugin import RESTART
from epkit._plugins.provider_list import ProviderList
from epkit._runtime.context import SessionContext
from epkit._runtime.fallback_warnings import FallbackWarnings
from epkit._runtime.plans import Plans
from epkit._runtime.retry import Backoff
from epkit.errors import DeviceError, DeviceLost, Error, FallbackError, OutOfRange
from epkit_graph.support.concurrency import cached_property
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption


@frozen()
class Route:
    """The providers that have failed, and the placement without them. It is replaced whole."""

    failovers: dict[str, Fallback]
    placement: Placement

    @cached_property
    def excluded(self) -> frozenset[str]:
        return frozenset(self.failovers)


class Router:
    """Leaves out a provider whose device fails, and takes it back. Runs read it without a lock.

    Args:
        on_switch: Is given the plan of each new route, with the lock of `providers` held.

    Attributes:
        backoffs: For each provider that has failed, when to try it again.
    """

    def __init__(
        self,
        plans: Plans,
        providers: ProviderList,
        context: SessionContext,
        on_switch: Callable[[Plan], None],
    ) -> None:
        self.plans = plans
        self.route = Route({}, Placement())
        self.backoffs: dict[str, Backoff] = {}
        self.warnings = FallbackWarnings(context.diagnostics)
        self._providers = providers
        self._context = context
        self._on_switch = on_switch
        self._unusable = unusable_fallbacks(providers, providers.first)

    def start(self) -> Plan:
        """Make the first plan, without any provider that fails meanwhile."""
        if self._unusable and self._context.strict:
            raise FallbackError(describe_fallbacks(self._unusable))
        with self._providers.lock:
            try:
                self._switch({})
            except DeviceError as error:
                reraise_interruption()
                self._reroute(error, run_id=None)
            return self.plans.ordinary(self.route.excluded)

    def reopen(self, excluded: frozenset[str]) -> None:
        """Open the devices that have restarted anew, and drop the plans that were on them."""
        providers = self._providers
        if not providers.restarted(excluded):
            return
        with providers.lock:
            for provider in providers.restarted(excluded):
                providers.reopen(provider)
                core_logger.info("provider %r has opened its device anew", provider.name)
                stale, self.plans = self.plans, self.plans.successor(provider.name)
                stale.afterwards.callback(provider.lease.retire)
                stale.lease.retire()
            self._switch(self.route.failovers)

    def serve_from(self, plans: Plans) -> None:
        """Call this with the lock held, once `plans` have made their plan for the route."""
        self.plans = plans
        self._switch(self.route.failovers)

    def fail_over(self, error: DeviceError, run_id: int) -> None:
        """Serve without the provider that failed, or raise."""
        with self._providers.lock:
            if error.provider in self.route.excluded:  # Another thread met the failure first.
                return
            failovers = self._reroute(error, run_id)
        self.announce(*failovers)

    def pass_over(self, error: OutOfRange, excluded: frozenset[str]) -> dict[str, Fallback]:
        """Prepare to do without the provider for one run, or raise. The route stays as it is."""
        name = self._name_to_leave(error)
        try:
            with self._providers.lock:
                plan = self.plans.ordinary(excluded | {name})
            unexpected = plan.placement.fallbacks
        except DeviceError:  # The run will meet that failure too.
            reraise_interruption()
            unexpected = ()
        except Error as obstacle:
            raise _with_no_way_out(error, obstacle) from error
        fallback = _describe_failover(name, error)
        self._context.statistics.counters[name].failovers += 1
        self._context.diagnostics.fallback(str(fallback))
        self.warnings.warn([fallback, *unexpected])
        return {name: fallback}

    def may_recover(self, name: str) -> bool:
        provider = self._providers.get(name)
        return provider is not None and provider.plugin.loss_of(provider.device) is None

    def take_back(self, name: str) -> None:
        with self._providers.lock:
            self.backoffs[name].recovered()
            self._switch({n: each for n, each in self.route.failovers.items() if n != name})

    def announce(self, *failovers: Fallback) -> None:
        """Tell listeners of a new route, and the user of these failovers and its new fallbacks."""
        self._context.diagnostics.changed()
        others = [each for each in self.route.placement.fallbacks if each.kind != "failover"]
        self.warnings.warn([*failovers, *others])

    def _switch(self, failovers: dict[str, Fallback]) -> None:
        """Serve without these providers from now on. Nothing changes if that cannot be planned."""
        context, plan = self._context, self.plans.ordinary(frozenset(failovers))
        for name in failovers.keys() - self.route.excluded:
            backoff = Backoff(context.retry_delay, context.max_retry_delay)
            self.backoffs.setdefault(name, backoff).failed()
        fallbacks = (*self._unusable, *failovers.values(), *plan.placement.fallbacks)
        placement = replace(plan.placement, fallbacks=fallbacks, moves=self.plans.moves)
        self.route = Route(failovers, placement)
        self._on_switch(plan)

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
                self._switch(self.route.failovers | failovers)
                break
            except DeviceError as another:
                reraise_interruption()
                error = another
            except Error as obstacle:
                raise _with_no_way_out(first, obstacle) from first

        counts = self.route.placement.counts
        for name, error in errors.items():
            context.statistics.counters[name].failovers += 1
            lost = isinstance(error, DeviceLost)
            context.diagnostics.failover(name, error.cause, run_id=run_id, to=counts, lost=lost)
        return list(failovers.values())

    def _name_to_leave(self, error: DeviceError) -> str:
        """The provider that failed. Raises if the session may not do without it."""
        name = error.provider
        if not self._context.fails_over or name is None or name not in self._providers.names:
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
