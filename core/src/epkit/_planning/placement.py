"""Where each node runs and why, as plain data."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from epkit.sdk import Shape
from epkit_graph.support.frozen import frozen

if TYPE_CHECKING:
    from epkit._plugins.provider_list import ProviderList

HOST = "host"
"""The source or target of a `Copy` that is the host's memory."""

FallbackKind: TypeAlias = Literal["unusable", "idle", "unlisted", "compile", "failover"]


@frozen(slots=True)
class Fallback:
    """One way in which work runs somewhere other than where it was asked to.

    Attributes:
        kind: `"unusable"`: the provider is missing, does not load or has no device. `"idle"`: it
            or its accelerator was offered nodes and took none. `"unlisted"`: it took nodes though
            it was not listed. `"compile"`: it could not compile what it claimed. `"failover"`: its
            device failed.
    """

    kind: FallbackKind
    provider: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"provider {self.provider!r} {self.cause}. Remedy: {self.remedy}."


def unusable_fallbacks(providers: ProviderList, names: Collection[str]) -> list[Fallback]:
    return [
        Fallback("unusable", name, f"cannot be used: {why.cause}", why.remedy)
        for name, why in providers.unusable().items()
        if name in names
    ]


def describe_fallbacks(fallbacks: Iterable[Fallback]) -> str:
    return "\n".join(map(str, fallbacks))


@frozen(slots=True)
class Declined:
    """Why a provider did not take a node."""

    provider: str
    reason: str


@frozen(slots=True)
class RefusalGroup:
    """The nodes that one provider declined for one reason."""

    provider: str
    reason: str
    nodes: tuple[str, ...]


@frozen(slots=True, kw_only=True)
class Obstacle:
    """Nodes of one operator that no provider takes, for the same reasons.

    Attributes:
        cause: With each provider's reason.
    """

    op: str
    nodes: tuple[str, ...]
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. Remedy: {self.remedy}."


@frozen(slots=True, kw_only=True)
class PlacedNode:
    """One node and who runs it.

    Attributes:
        provider: `None` for an If, Loop or Scan that core drives. The nodes of its bodies follow.
            In a model that cannot run, also `None` for each node that nobody takes.
        partition: The name of its partition.
        refusals: From the providers that came before, in order.
        origin: For a node of an expanded function or of a decomposition, the model's own node.
        parent: For a node in a body, the node that core drives.
        inputs: The names of the values that it reads, constants apart.
        on_host: It is arithmetic on shapes, which its provider leaves to the host.
        runs_on: If its provider wraps another runtime, the backend that this gave the node to.
        group: If it was claimed together with other nodes, the name of the first of them all.
    """

    name: str
    op: str
    provider: str | None
    precision: str | None
    partition: str | None
    refusals: tuple[Declined, ...]
    origin: str | None
    parent: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    on_host: bool = False
    runs_on: str | None = None
    group: str | None = None


@frozen(slots=True, kw_only=True)
class PlacedPartition:
    """Nodes that one call to a provider computes.

    Attributes:
        per_shape: It is compiled, and may be placed anew, for each set of input shapes.
        parent: For a partition in a body, the node that core drives.
    """

    name: str
    provider: str
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    per_shape: bool
    parent: str | None


@frozen(slots=True)
class Copy:
    """A value that crosses between memories, each a provider's name or `"host"`.

    Attributes:
        shape: As far as it is known before a run: a size may be a name, or `None`.
        item_size: The bytes of one element, if the type is known.
    """

    value: str
    source: str
    target: str
    shape: Shape | None = dataclasses.field(default=None, compare=False)
    item_size: int | None = dataclasses.field(default=None, compare=False)


@frozen(slots=True)
class DroppedClaim:
    """Nodes that a provider claimed as a group, and why it did not get them as one."""

    provider: str
    nodes: tuple[str, ...]
    reason: str


@frozen(slots=True)
class Move:
    """A partition that the policy `"fastest"` took from a provider, and what was measured.

    Attributes:
        nodes: The model's own.
    """

    source: str
    nodes: tuple[str, ...]
    reason: str


@frozen(slots=True, kw_only=True)
class PartitionTiming:
    """How long a partition takes alone, from host arrays to host arrays, here and elsewhere.

    Attributes:
        partitions: Its name. A provider's partitions within one If, Loop or Scan are timed
            together, as the whole of that node.
        nodes: The model's own.
        rivals: The providers that would take the nodes otherwise; none if they cannot move.
    """

    partitions: tuple[str, ...]
    provider: str
    nodes: tuple[str, ...]
    seconds: float
    rivals: tuple[str, ...]
    rival_seconds: float | None


@frozen(kw_only=True)
class Placement:
    """What runs where, and why. Constants that were folded away do not appear.

    Attributes:
        providers: Those that were offered nodes, in order of priority.
        nodes: In an order in which they run. Likewise `partitions`.
        copies: For a run whose feeds and results are host arrays.
        obstacles: Why the model cannot run. Only an `UnsupportedModel` has such a placement.
        blocked: Nodes that nobody could judge, because the obstacles hide their inputs' types.
        moves: How the policy `"fastest"` has changed the order of the list.
        caveats: What the options of a provider with nodes ask for, and its device does without.
    """

    providers: tuple[str, ...] = ()
    nodes: tuple[PlacedNode, ...] = ()
    partitions: tuple[PlacedPartition, ...] = ()
    copies: tuple[Copy, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    blocked: tuple[str, ...] = ()
    dropped_claims: tuple[DroppedClaim, ...] = ()
    moves: tuple[Move, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def counts(self) -> dict[str, int]:
        """How many of the model's own nodes each provider computes, if any."""
        sources = {(node.provider, node.origin or node.name) for node in self.nodes}
        counts = Counter(provider for provider, _ in sources)
        return {provider: counts[provider] for provider in self.providers if counts[provider]}

    @property
    def refusals(self) -> tuple[RefusalGroup, ...]:
        """The refusals by provider, each one's most frequent reason first."""
        nodes: dict[Declined, dict[str, None]] = {}
        for node in self.nodes:
            for refusal in node.refusals:
                nodes.setdefault(refusal, {})[node.origin or node.name] = None
        order = sorted(
            nodes, key=lambda key: (self.providers.index(key.provider), -len(nodes[key]))
        )
        return tuple(RefusalGroup(key.provider, key.reason, tuple(nodes[key])) for key in order)

    def node(self, name: str) -> PlacedNode:
        """The node of that name. Raises `KeyError` if it was folded, expanded or never there."""
        for node in self.nodes:
            if node.name == name:
                return node
        raise KeyError(name)

    def to_dict(self) -> dict[str, Any]:
        """Everything, `counts` and `refusals` included, as dicts, lists, text and numbers."""
        return {"counts": self.counts, **_plain(self), "refusals": _plain(self.refusals)}

    def to_json(self, *, indent: int | None = None) -> str:
        return json.dumps(self.to_dict(), indent=indent)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Placement:
        """The inverse of `to_dict`."""

        def fields(item: Mapping[str, Any]) -> dict[str, Any]:
            return {key: tuple(x) if isinstance(x, list) else x for key, x in item.items()}

        def node(item: Mapping[str, Any]) -> PlacedNode:
            refusals = [Declined(**refusal) for refusal in item["refusals"]]
            return PlacedNode(**fields({**item, "refusals": refusals}))

        return Placement(
            providers=tuple(data["providers"]),
            nodes=tuple(map(node, data["nodes"])),
            partitions=tuple(PlacedPartition(**fields(item)) for item in data["partitions"]),
            copies=tuple(Copy(**fields(item)) for item in data["copies"]),
            fallbacks=tuple(Fallback(**item) for item in data["fallbacks"]),
            obstacles=tuple(Obstacle(**fields(item)) for item in data.get("obstacles", ())),
            blocked=tuple(data.get("blocked", ())),
            dropped_claims=tuple(
                DroppedClaim(**fields(item)) for item in data.get("dropped_claims", ())
            ),
            moves=tuple(Move(**fields(item)) for item in data.get("moves", ())),
            caveats=tuple(data.get("caveats", ())),
        )

    def __repr__(self) -> str:
        return (
            f"<Placement: nodes {self.counts}, partitions {len(self.partitions)}, "
            f"copies {len(self.copies)}, fallbacks {len(self.fallbacks)}>"
        )


def _plain(item: Any) -> Any:
    if isinstance(item, tuple):
        return [_plain(each) for each in item]
    kind: type = type(item)
    names = _field_names(kind)
    return item if names is None else {name: _plain(getattr(item, name)) for name in names}


@functools.cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))
