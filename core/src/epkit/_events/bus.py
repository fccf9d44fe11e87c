"""The event bus: publishers append to bounded queues, and readers empty them on other threads.

Publishing never waits for a reader. What does not fit in a queue is dropped, and counted.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import field

from epkit_graph.support.frozen import frozen

QUEUE_CAPACITY = 50_000
"""How many events, each kernel counted singly, may wait for one reader."""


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
        session: The session's id, or `None` for what concerns the whole process.
        time_ns: When it happened or began, on the clock of `time.monotonic_ns()`.
        thread: The operating system's id of the thread on which it happened.
    """

    session: int | None = None
    time_ns: int = field(default_factory=time.monotonic_ns)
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


class Subscription:
    """One reader's queue.

    Attributes:
        session: Restricts the queue to one session's events and those of the whole process.
        wake: Called on the publisher's thread when the queue is getting full. Must not block.
        inherited: Whether the subscription goes on in a forked child.
    """

    def __init__(
        self,
        interest: Interest,
        *,
        session: int | None = None,
        capacity: int = QUEUE_CAPACITY,
        inherited: bool = False,
    ) -> None:
        self.interest = interest
        self.session = session
        self.wake: Callable[[], None] | None = None
        self.inherited = inherited
        self._capacity = capacity
        self._reset()

    def _reset(self) -> None:
        # Reentrant, because a finalizer or a signal handler may publish in the middle of `put`.
        self._lock = threading.RLock()
        self._events: list[Event] = []
        self._load = 0
        self._dropped = 0

    def covers(self, session: int | None) -> bool:
        return self.session is None or session is None or session == self.session

    def put(self, event: Event) -> None:
        """Queue an event whatever the interest, or count it as dropped."""
        weight = event.weight
        with self._lock:
            load = self._load
            # The last event may overshoot, or one larger than the queue could never be delivered.
            if load >= self._capacity:
                self._dropped += weight
                return
            self._load = load + weight
            self._events.append(event)
        if load < self._capacity // 4 <= load + weight and self.wake is not None:
            self.wake()

    def take(self) -> list[Event]:
        """Empty the queue. An `EventsDropped` at the end stands for what did not fit."""
        fresh: list[Event] = []
        with self._lock:
            events, self._events = self._events, fresh
            dropped, self._dropped = self._dropped, 0
            self._load = 0
        if dropped:
            events.append(EventsDropped(count=dropped))
        return events


class Bus:
    """The subscriptions of a process. Publishers read them without a lock."""

    def __init__(self) -> None:
        self.subscriptions: tuple[Subscription, ...] = ()
        self._watchers: list[Callable[[], None]] = []
        self._lock = threading.RLock()

    def publish(self, event: Event) -> None:
        for subscription in self.subscriptions:
            if subscription.covers(event.session) and event.matches(subscription.interest):
                subscription.put(event)

    def subscribe(self, subscription: Subscription) -> None:
        self._replace(lambda current: (*current, subscription))

    def unsubscribe(self, subscription: Subscription) -> None:
        """Stop filling the queue. What it holds can still be taken."""
        self._replace(lambda current: tuple(kept for kept in current if kept is not subscription))

    def change(self, subscription: Subscription, interest: Interest) -> None:
        subscription.interest = interest
        self._notify()

    def watch(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` whenever the levels that are asked for may have changed."""
        self._watchers.append(watcher)

    def profile_level(self, session: int) -> int:
        """The highest profile level that anyone wants of a session."""
        wanted = (each.interest.profile for each in self.subscriptions if each.covers(session))
        return max(wanted, default=0)

    def log_level(self) -> int | None:
        """The lowest log level that anyone wants."""
        wanted = (each.interest.log_level for each in self.subscriptions)
        return min((level for level in wanted if level is not None), default=None)

    def reset_in_child(self) -> None:
        """Forget the parent's readers and queued events, and any lock held during the fork."""
        self._lock = threading.RLock()
        for subscription in self.subscriptions:
            subscription._reset()
        self.subscriptions = tuple(each for each in self.subscriptions if each.inherited)

    def _replace(
        self, edit: Callable[[tuple[Subscription, ...]], tuple[Subscription, ...]]
    ) -> None:
        with self._lock:
            while True:
                current = self.subscriptions
                edited = edit(current)
                if self.subscriptions is current:  # Else a finalizer unsubscribed meanwhile.
                    self.subscriptions = edited
                    break
        self._notify()

    def _notify(self) -> None:
        for watcher in self._watchers:
            watcher()


bus = Bus()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=bus.reset_in_child)
