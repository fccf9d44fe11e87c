"""Times what the host does for a decoder's token and for a new length, and fails above the goals.

It runs on the stand-in with kernels skipped, planning for as many multiprocessors as an H100 has.
A time is that of a whole run as a user calls it, with the logits on the host. A real driver charges
more for each call than the stand-in does, so the calls are counted too.
"""

import functools
import logging
import statistics
import sys
import time

import numpy as np
from cuda_decoders import GrowingCache, SharedCache, llama

import epkit
from benchmarks import feeds
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from conftest import ON_STAND_IN, StandIn
from epkit.sdk import get_logger
from epkit_cuda._device.gpu import open_gpu

LAYERS, PROMPT, TOKENS = 32, 24, 1000
LONGEST_SENTENCE = 512
MULTIPROCESSORS = 132


class TraceCount(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.msg.startswith("tracing")


def cuda_session(model):
    return epkit.InferenceSession(model, providers=["cuda"], strict=True)


def tokens(cache):
    decoder = cache(cuda_session(llama(LAYERS)), LAYERS)
    decoder.feed(np.ones((1, PROMPT), np.int64))
    return [functools.partial(decoder.feed, np.ones((1, 1), np.int64))] * TOKENS


def new_lengths():
    session = cuda_session(prepare(MODELS["minilm"]))
    first, *lengths = np.random.default_rng(0).permutation(LONGEST_SENTENCE) + 1
    session.run(None, feeds.sentences(1, first))
    return [functools.partial(session.run, None, feeds.sentences(1, each)) for each in lengths]


SHARED_CACHE = functools.partial(SharedCache, capacity=PROMPT + TOKENS)
SCENARIOS = {  # With the goal for the median run, in milliseconds.
    "A token, growing cache": (functools.partial(tokens, GrowingCache), 0.5),
    "A token, shared cache": (functools.partial(tokens, SHARED_CACHE), 0.5),
    "A new MiniLM length": (new_lengths, 1.0),
}


def measure(runs, stand_in, traces):
    """Each run's milliseconds, driver calls and traces."""
    for run in runs:
        calls, traced, start = stand_in.count("calls"), traces.count, time.perf_counter()
        run()
        milliseconds = 1e3 * (time.perf_counter() - start)
        yield milliseconds, stand_in.count("calls") - calls, traces.count - traced


def main():
    if not ON_STAND_IN:
        return "this needs the stand-in: set EPKIT_TEST_DRIVER=stand-in"
    stand_in, traces, logger = StandIn(), TraceCount(), get_logger("cuda")
    stand_in.skip_kernels()
    open_gpu(0).multiprocessors = MULTIPROCESSORS
    logger.addHandler(traces)
    logger.setLevel(logging.INFO)
    logger.propagate = False

    print("| Run | Median | Goal | Driver calls | Runs that are traced | Each of those |")
    print("|---|---|---|---|---|---|")
    missed = []
    for name, (prepare_runs, goal) in SCENARIOS.items():
        times, calls, traced = zip(*measure(prepare_runs(), stand_in, traces), strict=True)
        median = statistics.median(times)
        slow = statistics.median(each for each, count in zip(times, traced, strict=True) if count)
        print(
            f"| {name} | {median:.2f} ms | {goal} ms | {statistics.median_low(calls)} "
            f"| {sum(traced)} of {len(times)} | {slow:.0f} ms |"
        )
        missed += [name] * (median > goal)
    return f"over the goal: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
