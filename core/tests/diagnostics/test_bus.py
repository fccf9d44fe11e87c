import logging
import threading

from epkit._events.bus import Bus, EventsDropped, Interest, Subscription
from epkit.sdk import ProfileLevel, Span
from epkit.sdk.events import Fallback, KernelsFinished, Log, PartitionInfo, RunFinished

PARTITION = PartitionInfo("p#0", "p", {}, {})


def subscribed(bus, interest, **keywords):
    subscription = Subscription(interest, **keywords)
    bus.subscribe(subscription)
    return subscription


def kernels(count):
    return KernelsFinished(run_id=1, partition=PARTITION, spans=[Span("k", 0, 1)] * count)


def test_each_subscription_gets_its_own_levels():
    bus = Bus()
    quiet = subscribed(bus, Interest(log_level=logging.WARNING))
    runs = subscribed(bus, Interest(sessions=False, profile=ProfileLevel.RUNS))
    everything = subscribed(bus, Interest(log_level=logging.DEBUG, profile=ProfileLevel.KERNELS))
    events = debug, error, fallback, run, _ = [
        Log(logger="epkit", level=logging.DEBUG, message="a"),
        Log(logger="epkit", level=logging.ERROR, message="b"),
        Fallback(message="c"),
        RunFinished(duration_ns=1, run_id=1, providers=("p",), error=None),
        kernels(1),
    ]
    for event in events:
        bus.publish(event)
    assert quiet.take() == [error, fallback]
    assert runs.take() == [run]
    assert everything.take() == events
    assert bus.log_level() == debug.level
    bus.unsubscribe(everything)
    assert (bus.log_level(), bus.profile_level(1)) == (logging.WARNING, ProfileLevel.RUNS)


def test_a_subscription_to_one_session_leaves_the_others_alone():
    bus = Bus()
    first = subscribed(bus, Interest(profile=ProfileLevel.KERNELS), session=1)
    bus.publish(Fallback(session=2, message="other"))
    assert first.take() == []
    assert (bus.profile_level(1), bus.profile_level(2)) == (ProfileLevel.KERNELS, ProfileLevel.OFF)


def test_a_full_queue_counts_every_event_that_it_drops():
    bus = Bus()
    subscription = subscribed(bus, Interest(profile=ProfileLevel.KERNELS), capacity=100)

    def publish():
        for _ in range(500):
            bus.publish(kernels(10))

    threads = [threading.Thread(target=publish) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    *kept, dropped = subscription.take()
    assert isinstance(dropped, EventsDropped)
    assert (len(kept), dropped.count) == (10, 20_000 - 100)
    assert subscription.take() == []


def test_a_child_keeps_only_inherited_subscriptions_and_none_of_their_events():
    bus = Bus()
    subscribed(bus, Interest())
    inherited = subscribed(bus, Interest(), inherited=True)
    bus.publish(Fallback(message="the parent's"))
    bus.reset_in_child()
    assert bus.subscriptions == (inherited,)
    assert inherited.take() == []
