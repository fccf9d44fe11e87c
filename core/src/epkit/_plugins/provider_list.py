"""A session's providers in order of priority: those that were listed, then the fallbacks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from epkit._events import core_logger
from epkit._plugins import registry
from epkit._plugins.provider import Provider, open_provider
from epkit._plugins.requests import Requests
from epkit._plugins.status import is_accelerator, is_available, keeps_precision, provider_status
from epkit._plugins.substitutes import Substitution, find_substitution
from epkit.errors import Error
from epkit.sdk import ProfileLevel, Settings, Unavailable
from epkit_graph.support.concurrency import Lock
from epkit_graph.support.interruptions import reraise_interruption

_reported_broken: set[str] = set()


class ProviderList:
    """Listed providers are opened at once, and a fallback provider only when it is reached.

    Attributes:
        listed: What the user listed; empty if nothing.
        requests: The same, after any `substitution`.
        first: The listed providers, or with no list the accelerators that core chose.
        names: Those, and then the fallback providers, whether or not they can be used.
        rivals: `first`, and the first fallback provider: those worth timing against each other.
        lock: Held while planning, so that one session calls one planning hook at a time.
    """

    def __init__(
        self,
        requests: Requests,
        settings: Settings,
        profiling: ProfileLevel,
        *,
        ahead_of_time: bool = False,
    ) -> None:
        self._ahead_of_time = ahead_of_time
        self.listed = requests
        self.substitution: Substitution | None = None
        self.settings = settings
        self.fallbacks = registry.fallback_names()
        self.names = self.fallbacks
        self.lock = Lock()
        self._profiling = profiling
        self._outcomes: dict[str, Provider | Unavailable] = {}
        try:
            self._open_first(requests)
            if substitution := find_substitution(requests, self.unusable()):
                self._substitute(substitution)
        except BaseException:
            self.close()
            raise

    def get(self, name: str) -> Provider | None:
        """One of `names`, opened now if need be; `None` if it cannot be used."""
        if name not in self._outcomes:
            with self.lock:
                if name not in self._outcomes:
                    self._open(name)
        outcome = self._outcomes[name]
        return outcome if isinstance(outcome, Provider) else None

    def usable(self, excluded: frozenset[str] = frozenset()) -> Iterator[Provider]:
        return filter(None, (self.get(name) for name in self.names if name not in excluded))

    def opened(self) -> list[Provider]:
        outcomes = map(self._outcomes.get, self.names)
        return [outcome for outcome in outcomes if isinstance(outcome, Provider)]

    def restarted(self, excluded: frozenset[str]) -> list[Provider]:
        """Those that must be opened anew, before a plan without `excluded` can run."""
        return [
            outcome
            for outcome in list(self._outcomes.values())
            if isinstance(outcome, Provider)
            and outcome.device_state.has_restarted
            and outcome.name not in excluded
        ]

    def reopen(self, provider: Provider) -> None:
        """Replace a provider, which becomes the caller's to close. An error changes nothing."""
        self._keep(provider.name, provider.reopened())

    def unusable(self) -> dict[str, Unavailable]:
        outcomes = self._outcomes.copy().items()
        return {name: outcome for name, outcome in outcomes if isinstance(outcome, Unavailable)}

    def options_by_long_name(self, provider: Provider) -> dict[str, dict[str, Any]]:
        """The provider as the user knows it. A substitute goes by the names that it serves."""
        if self.substitution is None or self.substitution.provider != provider.name:
            return {registry.long_name(provider.name): provider.option_values()}
        return {long: self.listed[name] for name, long in self.substitution.served.items()}

    def expects(self, provider: Provider) -> bool:
        """Whether the user would expect nodes to land on `provider`."""
        return provider.name in self.requests if self.requests else provider.description.listed

    def set_profiling(self, level: ProfileLevel) -> None:
        if level == self._profiling:
            return
        self._profiling = level
        for provider in self.opened():
            _tell_profiling(provider, level)

    def close(self) -> None:
        for provider in self.opened():
            provider.lease.retire()

    def _open_first(self, requests: Requests) -> None:
        self.requests = requests
        self.first = tuple(requests or _default_accelerators())
        self.names = tuple(dict.fromkeys((*self.first, *self.fallbacks)))
        self.rivals = tuple(dict.fromkeys((*self.first, *self.fallbacks[:1])))
        for name in self.first:
            self.get(name)

    def _substitute(self, substitution: Substitution) -> None:
        served = " and ".join(substitution.served.values())
        core_logger.info("provider %r serves %s", substitution.provider, served)
        self.substitution = substitution
        for name in (substitution.provider, *substitution.served):
            if isinstance(outcome := self._outcomes.pop(name, None), Provider):
                outcome.lease.retire()
        self._open_first(substitution.requests)

    def _open(self, name: str) -> None:
        given = self.requests.get(name, {})
        self._keep(name, open_provider(name, given, self.settings, self._ahead_of_time))

    def _keep(self, name: str, outcome: Provider | Unavailable) -> None:
        self._outcomes[name] = outcome
        if self._profiling and isinstance(outcome, Provider):
            _tell_profiling(outcome, self._profiling)


def _tell_profiling(provider: Provider, level: ProfileLevel) -> None:
    if provider.device_state.loss is not None:
        return
    try:
        provider.call("epkit_profile", level=level)
    except Error as error:  # Profiling never fails an inference.
        reraise_interruption()
        core_logger.warning("%s", error)


def _default_accelerators() -> Iterator[str]:
    for name in registry.installed_names():
        if name in (*registry.fallback_names(), *registry.substitute_names()):
            continue
        status = provider_status(name)
        if is_available(status) and is_accelerator(status) and keeps_precision(status):
            yield name
        elif status.unavailable is not None and not status.loads and name not in _reported_broken:
            _reported_broken.add(name)
            cause, remedy = status.unavailable.cause, status.unavailable.remedy
            core_logger.warning("provider %r does not load: %s; %s", name, cause, remedy)
