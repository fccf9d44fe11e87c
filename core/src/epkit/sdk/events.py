"""The listener contract: the events of a process, and the hooks that receive them.

A listener is a module, or any object, whose functions are marked with `@hookimpl`. It is found
through the entry-point group `epkit.listeners`, and runs only when the user names it, in
`EPKIT_LISTENERS` or to `epkit.diagnostics.listen`. Only `epkit_event` is required.

Later versions may add kinds of event, and fields to them. Ignore what you do not know.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from epkit._events.bus import Event, EventsDropped, Interest
from epkit.sdk._execution import ProfileLevel, Span
from epkit.sdk.hookspecs import hookimpl, hookspec
from epkit_graph.ir.graph import Node
from epkit_graph.support.frozen import frozen

__all__ = [
    "CopyFinished",
    "Event",
    "EventsDropped",
    "Failover",
    "Fallback",
    "Interest",
    "KernelsFinished",
    "ListenerControl",
    "Log",
    "PartitionFinished",
    "PartitionInfo",
    "PhaseFinished",
    "ProfileLevel",
    "Recovered",
    "RunFinished",
    "SessionEnded",
    "SessionState",
    "TimedEvent",
    "hookimpl",
]


@frozen(slots=True, kw_only=True)
class SessionState(Event):
    """A description of a live session.

    Attributes:
        description: JSON values under `model`, `options`, `providers`, `placement` and `stats`.
    """

    reason: Literal["created", "changed", "rundown"]
    description: Mapping[str, Any]


@frozen(slots=True, kw_only=True)
class SessionEnded(Event):
    """The session was closed or collected."""


@frozen(slots=True, kw_only=True)
class Fallback(Event):
    """Work was placed somewhere other than where it was asked to run.

    Attributes:
        replayed: It happened earlier, and is repeated as part of a rundown. Likewise below.
    """

    message: str
    replayed: bool = False


@frozen(slots=True, kw_only=True)
class Failover(Event):
    """A device failed in a run.

    Attributes:
        to: The providers that take over.
        lost: The device will not be tried again.
    """

    provider: str
    cause: str
    run_id: int | None
    to: tuple[str, ...]
    lost: bool
    replayed: bool = False


@frozen(slots=True, kw_only=True)
class Recovered(Event):
    """A provider that had failed serves the session again."""

    provider: str
    replayed: bool = False


@frozen(slots=True, kw_only=True)
class Log(Event):
    """A record from core's logger or a provider's. `level` is one of `logging`'s."""

    logger: str
    level: int
    message: str
    replayed: bool = False

    def matches(self, interest: Interest) -> bool:
        return interest.log_level is not None and self.level >= interest.log_level


@frozen(slots=True, kw_only=True)
class TimedEvent(Event):
    """Work that began at `time_ns`, reported when it ends. Needs `ProfileLevel.RUNS`."""

    duration_ns: int

    def matches(self, interest: Interest) -> bool:
        return interest.profile > 0


@frozen(slots=True, kw_only=True)
class PhaseFinished(TimedEvent):
    """A step of creating a session, or of compiling for it later."""

    name: str
    details: Mapping[str, Any]


@frozen(slots=True, kw_only=True)
class RunFinished(TimedEvent):
    """One inference. `providers` really served it; `error` says why it failed, if it did."""

    run_id: int
    providers: tuple[str, ...]
    error: str | None


@frozen(slots=True, eq=False)
class PartitionInfo:
    """Names a compiled partition, without keeping its weights alive.

    Attributes:
        ops: The operator of each node, by the node's name.
        origins: For each node of an expanded function, the name of the model's own node.
    """

    name: str
    provider: str
    ops: Mapping[str, str]
    origins: Mapping[str, str]

    @staticmethod
    def of(name: str, provider: str, nodes: Iterable[Node]) -> PartitionInfo:
        ops: dict[str, str] = {}
        origins: dict[str, str] = {}
        pending = list(nodes)
        for node in pending:
            ops[node.name] = node.op
            if node.origin is not None:
                origins[node.name] = node.origin
            for body in node.bodies():
                pending.extend(body.nodes)
        return PartitionInfo(name, provider, ops, origins)


@frozen(slots=True, kw_only=True)
class PartitionFinished(TimedEvent):
    """One call of a provider's executable."""

    run_id: int
    partition: PartitionInfo


@frozen(slots=True, kw_only=True)
class CopyFinished(TimedEvent):
    """A tensor moved between devices. `source` and `target` are providers' names, or `"host"`."""

    run_id: int
    value: str
    source: str
    target: str
    size: int


@frozen(slots=True, kw_only=True)
class KernelsFinished(Event):
    """What a provider reported during one call of a partition. Needs `ProfileLevel.KERNELS`."""

    run_id: int
    partition: PartitionInfo
    spans: Sequence[Span]

    def matches(self, interest: Interest) -> bool:
        return interest.profile >= ProfileLevel.KERNELS

    @property
    def weight(self) -> int:
        return len(self.spans)


class ListenerControl(Protocol):
    """A listener's hold on its subscription. May be kept, and used from any thread."""

    def set_interest(self, interest: Interest) -> None:
        """Change which events arrive. Sessions and vendor libraries follow at once."""

    def request_rundown(self) -> None:
        """Queue a `SessionState` for each live session, then the recent warnings and failovers."""


@hookspec
def epkit_listen(control: ListenerControl) -> None:
    """The listener is being switched on. No event arrives until this returns.

    Unless it sets another interest, a listener gets sessions, runs, and logs from `WARNING` up.
    """
    raise NotImplementedError


@hookspec
def epkit_event(event: Event) -> None:
    """Receive one event, in order, on a thread of the listener's own.

    Taking long delays no run: the queue overflows, and an `EventsDropped` says by how much.
    """
    raise NotImplementedError


@hookspec
def epkit_unlisten() -> None:
    """The listener is being switched off, or the interpreter exits. Comes after the last event."""
    raise NotImplementedError
