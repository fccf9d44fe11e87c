"""A million small runs, each checked, leave nothing behind."""

import numpy as np
import pytest

import epkit
from core.tests.support import GeneralPath, model
from tests.soak.usage import MIB, assert_flat, usage

MODEL = model("""g (float[n] x, int64 at) => (float[n] y, float picked) {
    square = Mul(x, x)
    y = Add(square, x)
    picked = Gather(y, at)
}""")
FIRST = np.array(0)


def plain(session, feeds):
    return session.run(None, feeds)


def general(session, feeds):
    return session.run(["y", "picked"], feeds, GeneralPath())


def from_lists(session, feeds):
    return session.run(None, {name: feed.tolist() for name, feed in feeds.items()})


def bound(session, feeds):
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    for name in ("y", "picked"):
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def after_a_refusal(session, feeds):
    with pytest.raises(epkit.InvalidInput, match="99"):
        session.run(None, feeds | {"at": np.array(99)})
    return session.run(None, feeds)


WAYS = [*[plain] * 16, general, from_lists, bound, after_a_refusal]


def run_and_check(session, count):
    for number in range(count):
        value, length = number % 1009, 1 + number % 13
        feeds = {"x": np.full(length, value, np.float32), "at": FIRST}
        y, picked = WAYS[number % len(WAYS)](session, feeds)
        assert y.tolist() == [value * value + value] * length
        assert picked == y[0]


def test_a_million_small_runs():
    with epkit.InferenceSession(MODEL, providers=["cpu"], strict=True) as session:
        run_and_check(session, 10_000)
        before = usage()
        run_and_check(session, 1_000_000)
        # The smallest allocation, lost on the rarest way, would come to 0.8 MiB.
        assert_flat(before, usage(), MIB // 2)
        assert session.stats["cpu"].runs == 1_010_000
