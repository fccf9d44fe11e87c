"""For providers that wrap another runtime: which of its backends have the nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from epkit._planning.compilation import Compiled
from epkit._planning.placement import Fallback, Placement
from epkit._planning.plan import PerShape
from epkit._plugins.provider import Provider


def with_backends(placement: Placement, actions: Iterable[Compiled | PerShape]) -> Placement:
    """The placement, with each node's `runs_on`, and a fallback for accelerators left idle."""
    by_provider: dict[Provider, dict[str, str]] = {}
    for action in actions:
        if isinstance(action, Compiled) and (runs_on := _runs_on(action)):
            by_provider.setdefault(action.provider, {}).update(runs_on)
    if not by_provider:
        return placement
    by_name = {provider.name: runs_on for provider, runs_on in by_provider.items()}
    nodes = tuple(
        replace(node, runs_on=by_name.get(node.provider or "", {}).get(node.name))
        for node in placement.nodes
    )
    idle = filter(None, itertools.starmap(_idle_accelerators, by_provider.items()))
    return replace(placement, nodes=nodes, fallbacks=(*placement.fallbacks, *idle))


def _runs_on(compiled: Compiled) -> dict[str, str]:
    with compiled.provider.guard("reading runs_on"):
        declared = getattr(compiled.executable, "runs_on", {})
        return {name: str(backend) for name, backend in declared.items()}


def _idle_accelerators(provider: Provider, runs_on: Mapping[str, str]) -> Fallback | None:
    """Those before the first that has work. A later one only gets what that leaves."""
    busy = dict.fromkeys(runs_on.values())
    idle = list(itertools.takewhile(lambda name: name not in busy, provider.device.accelerators))
    if not idle:
        return None
    cause = f"runs its nodes on {' and '.join(busy)}, because {' and '.join(idle)} took none"
    remedy = (
        f"see the log of 'epkit.provider.{provider.name}' at the level DEBUG for the reasons, "
        "or take it off the list"
    )
    return Fallback("idle", provider.name, cause, remedy)
