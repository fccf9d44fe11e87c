"""All that a session needs to start, as the compile cache and compiled files both store it.

That is the model's interface, the plan, and what each provider was like when the plan was made.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from epkit._artifacts.container import Container, Damaged, Writer, expecting_damage
from epkit._artifacts.keys import in_todays_terms
from epkit._artifacts.partition_cache import Stale
from epkit._artifacts.plan_format import (
    PlanReader,
    decode_interface,
    decode_slots,
    encode_interface,
    encode_plan,
    has_bytes,
)
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled
from epkit._planning.interface import Interface
from epkit._planning.plan import Plan
from epkit._plugins.provider import Provider
from epkit._plugins.provider_list import ProviderList

Target: TypeAlias = Callable[[Provider], Mapping[str, Any]]
"""Says, as JSON values, what a provider's claims and executables depend on."""

_PROVIDERS_KEY = "lineup"  # Fixed by version 1 of the format.


class _StoredProvider(NamedTuple):
    """A provider as it was when the plan was made.

    Attributes:
        works: It took nodes.
        wanted: See `_is_wanted`.
    """

    works: bool
    wanted: bool
    target: dict[str, Any]


def consulted_providers(plan: Plan, providers: ProviderList) -> list[Provider]:
    """The providers that shaped the plan: all up to the last one that took a node."""
    waiting = {partition.provider for partition in plan.placement.partitions}
    consulted, usable = [], providers.usable()
    while waiting:
        consulted.append(next(usable))
        waiting.discard(consulted[-1].name)
    return consulted


def encode_stored_plan(
    plan: Plan,
    interface: Interface,
    providers: ProviderList,
    target: Target,
    sections: Mapping[Compiled, int],
    writer: Writer,
) -> dict[str, Any]:
    """The steps of the plan are left out unless all of its partitions are among `sections`."""
    working = plan.placement.counts
    is_whole = all(map(has_bytes, plan.partitions()))
    return {
        "interface": encode_interface(interface),
        _PROVIDERS_KEY: [
            {
                "name": provider.name,
                "works": provider.name in working,
                "wanted": _is_wanted(provider, providers, provider.name in working),
                "target": target(provider),
            }
            for provider in consulted_providers(plan, providers)
        ],
        "plan": encode_plan(plan, sections, writer) if is_whole else None,
    }


class StoredPlan:
    """Reads what `encode_stored_plan` gave. Raises `Damaged` wherever that makes no sense."""

    def __init__(self, container: Container, target: Target) -> None:
        self.container = container
        self._target = target
        with expecting_damage():
            self.interface = decode_interface(container.contents["interface"])
            self._plan = container.contents["plan"]
            self._providers = {
                str(each["name"]): _StoredProvider(
                    bool(each["works"]), bool(each["wanted"]), dict(each["target"])
                )
                for each in container.contents[_PROVIDERS_KEY]
            }
            if self._plan is not None and not _fits(self._plan, self.interface):
                raise Damaged("is damaged: its plan does not fit its inputs and outputs")

    def was_made_for(self, provider: Provider) -> bool:
        """Whether the provider is as it was, so that its bytes can be loaded."""
        stored = self._providers.get(provider.name)
        if stored is None:
            return False
        return in_todays_terms(stored.target, provider) == self._target(provider)

    def restore(self, providers: ProviderList, diagnostics: SessionDiagnostics) -> Plan | None:
        """The plan, if its steps were stored. Raises `Stale` if these providers could differ."""
        matched = self._match(providers)
        if self._plan is None:
            return None
        return PlanReader(self.container, matched, diagnostics).read(self._plan)

    def _match(self, providers: ProviderList) -> dict[str, Provider]:
        matched, usable = {}, providers.usable()
        for name, (works, wanted, stored) in self._providers.items():
            provider = next(usable, None)
            if provider is None or provider.name != name:
                found = "no provider" if provider is None else repr(provider.name)
                raise Stale(
                    f"was compiled for {list(self._providers)}, and {found} stands for {name!r}"
                )
            if wanted != _is_wanted(provider, providers, works):
                raise Stale(f"was compiled for a list {'with' if wanted else 'without'} {name!r}")
            target = in_todays_terms(stored, provider)
            for aspect, now in self._target(provider).items():
                if target.get(aspect) != now:
                    raise Stale(
                        f"was compiled for provider {name!r} with {aspect} "
                        f"{target.get(aspect)!r}, not {now!r}"
                    )
            matched[name] = provider
        return matched


def _fits(plan: Any, interface: Interface) -> bool:
    inputs = [slot.name for slot in decode_slots(plan["slots"][: plan["input_count"]])]
    required = [each.name for each in interface.inputs if not each.has_default]
    return inputs == required and len(plan["outputs"]) == len(interface.outputs)


def _is_wanted(provider: Provider, providers: ProviderList, works: bool) -> bool:
    """Whether the user asked for the provider, which decides the fallbacks that the plan lists."""
    return providers.expects(provider) if works else provider.name in providers.requests
