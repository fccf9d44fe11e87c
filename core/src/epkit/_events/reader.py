"""Emptying a subscription's queue, off the threads that fill it."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Sequence

from epkit._events.bus import Event, Subscription, bus
from epkit._events.workers import READ_INTERVAL, Worker
from epkit_graph.support.concurrency import Lock


class Reader:
    """Hands a subscription's events to `deliver`, in batches, on a thread of its own."""

    def __init__(
        self,
        name: str,
        subscription: Subscription,
        *,
        deliver: Callable[[Sequence[Event]], None],
        finish: Callable[[], None],
    ) -> None:
        self._subscription = subscription
        self._deliver = deliver
        self._finish = finish
        self._delivering = Lock()
        # Unlike threading.Event, a SimpleQueue may be signalled from a finalizer.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._worker = Worker(
            name,
            step=self._step,
            wake=self._wake,
            finish=self._drain,
            inherited=subscription.inherited,
        )
        subscription.wake = self._wake

    def start(self) -> None:
        self._worker.start()
        bus.subscribe(self._subscription)

    def flush(self) -> None:
        """Deliver what is queued, on the calling thread."""
        with self._delivering:
            if events := self._subscription.take():
                self._deliver(events)

    def close(self, timeout: float | None = None) -> None:
        """Unsubscribe, and wait until the rest is delivered."""
        bus.unsubscribe(self._subscription)
        self._worker.stop(timeout)

    def _wake(self) -> None:
        self._wakeups.put(None)

    def _step(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=READ_INTERVAL)
        self.flush()

    def _drain(self) -> None:
        self.flush()
        self._finish()
