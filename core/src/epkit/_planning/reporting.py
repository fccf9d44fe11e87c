"""Telling users about a partitioning: its placement, and the ways in which it is a fallback."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from epkit._planning.compilation import Compiled
from epkit._planning.partitioning import AssignedPartition, ControlFlow, Part, Partitioning
from epkit._planning.placement import (
    HOST,
    Copy,
    Declined,
    DroppedClaim,
    Fallback,
    PlacedNode,
    PlacedPartition,
    Placement,
    unusable_fallbacks,
)
from epkit._planning.plan import PerShape
from epkit._plugins.provider_list import ProviderList
from epkit.sdk import Claim, DataType, Node, TensorType, Value

_EXPLAIN = "`epkit explain` gives the reason for each node"


def find_fallbacks(
    partitioning: Partitioning, providers: ProviderList, should_work: Collection[str]
) -> list[Fallback]:
    """Providers of `should_work` that took nothing, and providers that unexpectedly took nodes."""
    taken: dict[str, list[tuple[Node, tuple[Declined, ...]]]] = {}
    for part, owner, _ in _walk(partitioning):
        if isinstance(part, AssignedPartition):
            nodes = ((node, owner.refusals.get(node, ())) for node in part.partition.nodes)
            taken.setdefault(part.provider.name, []).extend(nodes)

    fallbacks = []
    for name in should_work:
        reasons = Counter(
            f"{node.op}: {refusal.reason}"
            for nodes in taken.values()
            for node, refusals in nodes
            for refusal in refusals
            if refusal.provider == name
        )
        if reasons and name not in taken:
            cause = f"took none of the {_nodes(reasons.total())} on offer ({_commonest(reasons)})"
            fallbacks.append(Fallback("idle", name, cause, f"take it off the list; {_EXPLAIN}"))

    for provider in providers.opened():
        if provider.name in taken and not providers.expects(provider):
            reasons = Counter(
                f"{node.op}, on {refusals[-1].provider}: {refusals[-1].reason}"
                if refusals
                else node.op
                for node, refusals in taken[provider.name]
            )
            cause = f"was not listed, but runs {_nodes(reasons.total())} ({_commonest(reasons)})"
            remedy = f"add {provider.name!r} to the list if that is fine; {_EXPLAIN}"
            earlier = set(providers.names[: providers.names.index(provider.name)]) - set(
                providers.requests
            )
            fallbacks += unusable_fallbacks(providers, earlier)
            fallbacks.append(Fallback("unlisted", provider.name, cause, remedy))
    return list(dict.fromkeys(fallbacks))


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def _commonest(reasons: Counter[str]) -> str:
    shown = [reason for reason, _ in reasons.most_common(3)]
    return "; ".join(shown + ["..."] * (len(reasons) > len(shown)))


def _walk(
    partitioning: Partitioning, parent: str | None = None
) -> Iterator[tuple[Part, Partitioning, str | None]]:
    """Every part, with its partitioning and the name of the node whose body that is."""
    for part in partitioning.parts:
        yield part, partitioning, parent
        if isinstance(part, ControlFlow):
            for body in part.bodies.values():
                yield from _walk(body, part.node.name)


def describe(
    partitioning: Partitioning,
    actions: Mapping[AssignedPartition, Compiled | PerShape],
    order: Sequence[str],
    fallbacks: Iterable[Fallback],
) -> Placement:
    """`actions` is empty for a partitioning that cannot run, of which nothing is compiled."""
    nodes: list[PlacedNode] = []
    partitions: list[PlacedPartition] = []
    caveats: dict[str, str] = {}
    for part, owner, parent in _walk(partitioning):
        if not isinstance(part, AssignedPartition):
            nodes.append(_place(part.node, owner, parent))
            continue
        partition = part.partition
        caveats[part.provider.name] = part.provider.device.caveat
        claims = {node: claim for claim in partition.claims for node in claim.nodes}
        nodes += [_place(node, owner, parent, part, claims.get(node)) for node in partition.nodes]
        partitions.append(
            PlacedPartition(
                name=partition.name,
                provider=part.provider.name,
                nodes=tuple(node.name for node in partition.nodes),
                inputs=_names(partition.inputs),
                outputs=_names(partition.outputs),
                per_shape=part.per_shape,
                parent=parent,
            )
        )

    asked = {node.provider for node in nodes}
    asked |= {refusal.provider for node in nodes for refusal in node.refusals}
    traffic = _Traffic(actions)
    traffic.follow(partitioning)
    traffic.need(partitioning.graph.outputs, HOST)
    return Placement(
        providers=tuple(name for name in order if name in asked),
        nodes=tuple(nodes),
        partitions=tuple(partitions),
        copies=tuple(traffic.copies),
        fallbacks=tuple(fallbacks),
        dropped_claims=tuple(_dropped_claims(partitioning)),
        caveats=tuple(f"provider {name!r}: {text}" for name, text in caveats.items() if text),
    )


def _dropped_claims(partitioning: Partitioning) -> Iterator[DroppedClaim]:
    for owner in dict.fromkeys(owner for _, owner, _ in _walk(partitioning)):
        for provider, (claim, reason, culprit) in owner.dropped:
            names = tuple(node.name for node in claim.nodes)
            yield DroppedClaim(
                provider.name, names, f"{reason}: {culprit.name!r}" if culprit else reason
            )


def _place(
    node: Node,
    partitioning: Partitioning,
    parent: str | None,
    assigned: AssignedPartition | None = None,
    claim: Claim | None = None,
) -> PlacedNode:
    precision = None
    if assigned:  # Only the arithmetic on shapes that is left to the host has no claim.
        precision = (claim.precision or assigned.provider.precision) if claim else "model"
    return PlacedNode(
        name=node.name,
        op=node.op,
        provider=assigned.provider.name if assigned else None,
        precision=precision,
        partition=assigned.partition.name if assigned else None,
        refusals=partitioning.refusals.get(node, ()),
        origin=node.origin,
        parent=parent,
        inputs=_names(value for value in node.reads() if not value.is_constant),
        outputs=_names(node.writes()),
        on_host=assigned is not None and node in assigned.partition.host_nodes,
        group=claim.nodes[0].name if claim and len(claim.nodes) > 1 else None,
    )


def _names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(value.name for value in values)


class _Traffic:
    """Follows values from memory to memory, as a run would. Copies go through the host."""

    def __init__(self, actions: Mapping[AssignedPartition, Compiled | PerShape]) -> None:
        self.copies: list[Copy] = []
        self._actions = actions
        self._places: dict[Value | None, list[str]] = {}

    def follow(self, partitioning: Partitioning) -> None:
        for part in partitioning.parts:
            if isinstance(part, AssignedPartition):
                self._follow_partition(part)
            elif isinstance(part, ControlFlow):
                self._follow_control(part)

    def need(self, values: Iterable[Value | None], target: str) -> None:
        for value in filter(None, values):
            places = self._places.setdefault(value, [HOST])
            if target in places or not _can_move(value):
                continue
            if HOST not in places:
                self.copies.append(_copy_of(value, places[0], HOST))
                places.append(HOST)
            if target != HOST:
                self.copies.append(_copy_of(value, HOST, target))
                places.append(target)

    def _follow_partition(self, assigned: AssignedPartition) -> None:
        partition, action, name = (
            assigned.partition,
            self._actions.get(assigned),
            assigned.provider.name,
        )
        if isinstance(action, Compiled):
            inputs, outputs = action.device_inputs, action.device_outputs
        else:
            remote = assigned.provider.memory is not None
            constants = () if action is None else action.constants
            inputs = tuple(remote and i not in constants for i in range(len(partition.inputs)))
            outputs = (remote,) * len(partition.outputs)
        for value, on_device in zip(partition.inputs, inputs, strict=True):
            self.need([value], name if on_device else HOST)
        for value, on_device in zip(partition.outputs, outputs, strict=True):
            self._places[value] = [name if on_device and _can_move(value) else HOST]

    def _follow_control(self, driven: ControlFlow) -> None:
        """The values of a branch and those that a Loop carries stay where they are."""
        node = driven.node
        self.need(node.inputs[:2] if node.op == "Loop" else node.inputs, HOST)
        carried = node.inputs[2:] if node.op == "Loop" else ()
        for body in driven.bodies.values():
            inputs, outputs = body.graph.inputs, body.graph.outputs
            self._pass_on(carried, inputs[2:])
            self.follow(body)
            kept = outputs if node.op == "If" else outputs[1 : 1 + len(carried)]
            self.need((value for value in outputs if value not in kept), HOST)
            self._pass_on(kept, node.outputs)

    def _pass_on(self, sources: Sequence[Value | None], targets: Sequence[Value | None]) -> None:
        for source, target in zip(sources, targets, strict=False):
            self._places[target] = list(self._places.get(source, [HOST]))


def _copy_of(value: Value, source: str, target: str) -> Copy:
    item_size = None if value.dtype is None else value.dtype.numpy.itemsize
    return Copy(value.name, source, target, value.shape, item_size)


def _can_move(value: Value) -> bool:
    return isinstance(value.type, TensorType | None) and value.dtype != DataType.STRING
