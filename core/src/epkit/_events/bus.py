"""The event bus: publishers append to bounded queues, and readers empty them on other threads.

Publishing never waits for a reader. What does not fit in a queue is dropped, and counted.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from epkit.sdk.events import Event, EventsDropped, Interest
from epkit_platform import after_fork

QUEUE_CAPACITY = 50_000
"""How many events may wait for one reader. Each kernel counts as one event."""


class Subscription:
    """One reader's queue.

    Attributes:
        session: Restricts the queue to one session's events and those of the whole process.
        wake: Called on the publisher's thread when the queue is a quarter full. Must not block.
        inherited: Whether the subscription continues in a forked child.
    """

    def __init__(
        self,
        interest: Interest,
        *,
        session: int | None = None,
        wake: Callable[[], None] | None = None,
        capacity: int = QUEUE_CAPACITY,
        inherited: bool = False,
    ) -> None:
        self.interest = interest
        self.session = session
        self.wake = wake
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
        """Queue an event without checking the interest. If the queue is full, count it as lost."""
        weight = event.weight
        with self._lock:
            load = self._load
            # The last event may exceed the capacity, so that even a huge one can be delivered.
            if load >= self._capacity:
                self._dropped += weight
                return
            self._load = load + weight
            self._events.append(event)
        if load < self._capacity // 4 <= load + weight and self.wake is not None:
            self.wake()

    def take(self) -> list[Event]:
        """Empty the queue. If events did not fit, the last one is an `EventsDropped`."""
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
        self._flushers: list[Callable[[Subscription], None]] = []
        self._lock = threading.RLock()

    def publish(self, event: Event) -> None:
        for subscription in self.subscriptions:
            if subscription.covers(event.session) and event.matches(subscription.interest):
                subscription.put(event)

    def subscribe(self, subscription: Subscription) -> None:
        self._replace(lambda current: (*current, subscription))

    def unsubscribe(self, subscription: Subscription) -> None:
        """Stop filling the queue. What it holds can still be taken."""
        self._flush(subscription)
        self._replace(lambda current: tuple(kept for kept in current if kept is not subscription))

    def change(self, subscription: Subscription, interest: Interest) -> None:
        self._flush(subscription)
        subscription.interest = interest
        self._notify()

    def before_leaving(self, flush: Callable[[Subscription], None]) -> None:
        """Call `flush` before a reader leaves or changes its interest, to publish what is owed."""
        self._flushers.append(flush)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Call `watcher` whenever the wanted log or profile levels may have changed."""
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

    def _flush(self, subscription: Subscription) -> None:
        for flush in self._flushers:
            flush(subscription)

    def _notify(self) -> None:
        for watcher in self._watchers:
            watcher()


bus = Bus()
after_fork(bus.reset_in_child)
