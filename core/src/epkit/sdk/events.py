"""The listener contract: the events of a process, and the hooks that receive them.

A listener is a module, or any object, whose functions are marked with `@hookimpl`. Most need only
`epkit_event`. One in the entry-point group `epkit.listeners` runs when the user names it, in
`EPKIT_LISTENERS` or to `epkit.diagnostics.listen`. One in the group `epkit.default_listeners` is
switched on before the first session, without being named.

Later versions may add kinds of event, and fields to them. Ignore what you do not know.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, Protocol

from epkit.sdk._execution import ProfileLevel, Span
from epkit.sdk.hookspecs import hookimpl, hookspec
from epkit_graph.ir.graph import Node
from epkit_graph.support.frozen import frozen

__all__ = [
    "CopyFinished",
    "Event",
    "EventQueue",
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


@frozen(kw_only=True)
class Interest:
    """Which events a listener wants.

    Attributes:
        sessions: Sessions opening, changing and closing, with their fallbacks and failovers.
        log_level: The lowest of `logging`'s levels to deliver; `None` for no log records.
        profile: A `ProfileLevel`.
    """

    sessions: bool = True
    log_level: int | None = None
    profile: int = 0


@frozen(slots=True, kw_only=True)
class Event:
    """Something that happened.

    Attributes:
        session: The session's id, or `None` for an event that concerns the whole process.
        time_ns: When it happened or began, on the clock of `time.perf_counter_ns()`.
        thread: The operating system's id of the thread on which it happened.
    """

    session: int | None = None
    time_ns: int = field(default_factory=time.perf_counter_ns)
    thread: int = field(default_factory=threading.get_native_id)

    def matches(self, interest: Interest) -> bool:
        """Whether a listener with this interest is to get the event."""
        return interest.sessions

    @property
    def weight(self) -> int:
        """How much room the event takes in a queue."""
        return 1


@frozen(slots=True, kw_only=True)
class EventsDropped(Event):
    """The listener fell behind, and `count` events were lost since it last read."""

    count: int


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
        replayed: It happened earlier, and is repeated as part of a rundown. `Failover`,
            `Recovered` and `Log` have this field too.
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
    """One inference. `providers` are those that ran it; `error` says why it failed, if it did."""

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


class EventQueue(Protocol):
    """A bounded queue of events that a listener reads itself. Made by `open_queue`."""

    def take(self) -> list[Event]:
        """Remove and return all events, without waiting. An `EventsDropped` reports any loss."""

    def close(self) -> None:
        """Stop collecting events. Those collected so far can still be taken."""


class ListenerControl(Protocol):
    """What a listener can ask of core. It may be kept, and used from any thread."""

    def set_interest(self, interest: Interest) -> None:
        """Change which events `epkit_event` gets. Sessions and vendor libraries follow at once."""

    def request_rundown(self) -> None:
        """Queue a `SessionState` for each live session, then the recent warnings and failovers."""

    def rundown(self, session: int | None = None) -> list[Event]:
        """Return the events that `request_rundown` would queue, or only those of one session."""

    def open_queue(
        self,
        interest: Interest,
        *,
        session: int | None = None,
        wake: Callable[[], None] | None = None,
    ) -> EventQueue:
        """Start collecting events, for a listener that has its own thread or several consumers.

        The queue is closed with the listener, and collects nothing in a forked child.

        Args:
            session: Collect only this session's events, and those of the whole process.
            wake: Called on the publisher's thread when the queue is a quarter full. It must
                neither block nor raise.
        """


@hookspec
def epkit_listen(control: ListenerControl) -> None:
    """The listener is being switched on. No event arrives until this returns.

    Unless it sets another interest, a listener gets sessions, runs, and logs from `WARNING` up.
    """
    raise NotImplementedError


@hookspec
def epkit_event(event: Event) -> None:
    """Receive one event, in order, on a thread of the listener's own.

    A slow listener never delays a run. Its queue overflows, and an `EventsDropped` gives the count.
    A listener without this hook has no thread, and costs a run nothing.
    """
    raise NotImplementedError


@hookspec
def epkit_session_opened(session: int) -> None:
    """A session is ready. Called on the thread that creates it, which waits for this to return."""
    raise NotImplementedError


@hookspec
def epkit_session_closed(session: int, explicit: bool) -> None:
    """A session has ended, or could not be created. Called on the thread that ends it.

    `explicit` is true if the program called `close()`, which passes on a `ProfileError` from this
    hook. Otherwise the call may come from a finalizer or an exit handler.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def epkit_start_profile(
    session: int, path: str | os.PathLike[str] | None, level: ProfileLevel, inputs: Sequence[str]
) -> Any:
    """Start recording a session, into `path` or else into memory. Called on the program's thread.

    Core asks only the first listener that has this hook, normally that of `epkit-diagnostics`. The
    result goes to the caller of `session.profile()`, and core uses its `path`, `start_ns` and
    `end()`. `inputs` are the session's own files, which the recording must not overwrite.
    """
    raise NotImplementedError


@hookspec
def epkit_unlisten() -> None:
    """The listener is being switched off, or the interpreter exits. Comes after the last event."""
    raise NotImplementedError
