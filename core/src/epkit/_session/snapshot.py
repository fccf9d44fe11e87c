"""A session's start as it is stored, in the cache and in compiled files alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from epkit._cache.container import Container, Damaged, Writer, expecting_damage
from epkit._cache.partitions import Stale
from epkit._events import SessionDiagnostics
from epkit._planning.compilation import Compiled
from epkit._planning.plan import Plan
from epkit._planning.saving import PlanReader, decode_slots, encode_plan, has_bytes, partitions_of
from epkit._plugins.lineup import Lineup
from epkit._plugins.provider import Provider
from epkit._session.interface import Interface
from epkit._session.signature import Signature

Target = Callable[[Provider], Mapping[str, Any]]
"""Says, as JSON values, what a provider's answers depend on."""


def consulted(plan: Plan, lineup: Lineup) -> list[Provider]:
    """The providers that had a say: all up to the last one that took a node."""
    waiting = {partition.provider for partition in plan.placement.partitions}
    providers, usable = [], lineup.usable()
    while waiting:
        providers.append(next(usable))
        waiting.discard(providers[-1].name)
    return providers


def encode_snapshot(
    plan: Plan,
    interface: Interface,
    lineup: Lineup,
    target: Target,
    sections: Mapping[Compiled, int],
    writer: Writer,
) -> dict[str, Any]:
    """The plan itself is left out unless all of its partitions are among `sections`."""
    working = plan.placement.counts
    is_whole = all(map(has_bytes, partitions_of(plan)))
    return {
        "interface": interface.encode(),
        "lineup": [
            {
                "name": provider.name,
                "works": provider.name in working,
                "wanted": _is_wanted(provider, lineup, provider.name in working),
                "target": target(provider),
            }
            for provider in consulted(plan, lineup)
        ],
        "plan": encode_plan(plan, sections, writer) if is_whole else None,
    }


class Snapshot:
    """Raises `Damaged` wherever the container's contents make no sense."""

    def __init__(self, container: Container, target: Target) -> None:
        self.container = container
        self._target = target
        with expecting_damage():
            self.interface = Interface.decode(container.contents["interface"])
            self._plan = container.contents["plan"]
            self._lineup = {
                str(each["name"]): (bool(each["works"]), bool(each["wanted"]), dict(each["target"]))
                for each in container.contents["lineup"]
            }
            if self._plan is not None and not _fits(self._plan, self.interface.signature):
                raise Damaged("is damaged: its plan does not fit its inputs and outputs")

    def fits(self, provider: Provider) -> bool:
        """Whether the provider is as it was, so that its bytes can be loaded."""
        stored = self._lineup.get(provider.name)
        return stored is not None and stored[2] == self._target(provider)

    def restore(self, lineup: Lineup, diagnostics: SessionDiagnostics) -> Plan | None:
        """The plan, if one was stored. Raises `Stale` if this lineup could have made another."""
        providers = self._match(lineup)
        if self._plan is None:
            return None
        return PlanReader(self.container, providers, diagnostics).read(self._plan)

    def _match(self, lineup: Lineup) -> dict[str, Provider]:
        providers, usable = {}, lineup.usable()
        for name, (works, wanted, target) in self._lineup.items():
            provider = next(usable, None)
            if provider is None or provider.name != name:
                found = "no provider" if provider is None else repr(provider.name)
                raise Stale(
                    f"was compiled for {list(self._lineup)}, and {found} stands for {name!r}"
                )
            if wanted != _is_wanted(provider, lineup, works):
                raise Stale(f"was compiled for a list {'with' if wanted else 'without'} {name!r}")
            for aspect, now in self._target(provider).items():
                if target.get(aspect) != now:
                    raise Stale(
                        f"was compiled for provider {name!r} with {aspect} "
                        f"{target.get(aspect)!r}, not {now!r}"
                    )
            providers[name] = provider
        return providers


def _fits(plan: Any, signature: Signature) -> bool:
    inputs = [slot.name for slot in decode_slots(plan["slots"][: plan["input_count"]])]
    output_count = len(signature.output_names)
    return inputs == list(signature.required) and len(plan["outputs"]) == output_count


def _is_wanted(provider: Provider, lineup: Lineup, works: bool) -> bool:
    """This decides whether the provider's part in a plan counts as a fallback."""
    return lineup.expects(provider) if works else provider.name in lineup.requests
