"""MiniLM from eight threads, while listeners come and go, providers switch and a device fails."""

import collections
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import epkit
from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.catalog import MODELS
from benchmarks.feeds import sentences
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session
from core.tests.support import Accelerator, registered
from epkit import sdk
from epkit.diagnostics import ProfileLevel, attach, listen, read_trace, summarize
from tests.soak.usage import MIB, assert_flat, usage

THREADS, ROUNDS, RUNS_PER_ROUND = 8, 10, 1000
LONGEST = 128
HAPPENINGS = ["cpu", "chip+cpu", "cpu after a failover", "Failover", "Recovered", "RunFinished"]
HAPPENINGS += ["traced", "profiled", "switches", "cancelled"]


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class Chip(Accelerator):
    """Takes each layer's Softmax, into memory of its own, compiled for each length."""

    def __init__(self):
        super().__init__({"Softmax"}, kernels={"Softmax": softmax})
        self.log = self.compiled = collections.deque(maxlen=0)
        self.is_failing = False
        self.before_run = self.before_download = self._inject

    def _inject(self, partition=None):
        if self.is_failing:
            raise sdk.DeviceError("the injected fault")


class Storm:
    """Its pauses are counted in runs, so it is the same storm on a slow machine.

    Attributes:
        seen: How often each thing happened.
    """

    def __init__(self, session, chip, expected, folder):
        self.seen = collections.Counter()
        self._session, self._chip, self._expected, self._folder = session, chip, expected, folder
        self._calm = threading.Event()
        self._runs = 0

    def round(self, number):
        self._calm.clear()
        disturbances = [self._observe, self._switch, self._fail, self._misuse]
        with ThreadPoolExecutor(THREADS + len(disturbances)) as threads:
            try:
                others = [threads.submit(self._repeat, each, number) for each in disturbances]
                list(threads.map(self._serve, range(number * THREADS, (number + 1) * THREADS)))
            finally:
                self._calm.set()
        for each in others:
            each.result()

    @sdk.hookimpl
    def epkit_event(self, event):
        self.seen[type(event).__name__] += 1

    def _serve(self, seed):
        chance = random.Random(seed)
        for _ in range(RUNS_PER_ROUND // THREADS):
            length = round(LONGEST ** chance.random())  # Most are short, as sentences are.
            outputs = self._session.run(None, sentences(1, length))
            assert relative_error(outputs, self._expected[length]) <= TOLERANCE
            self._runs += 1
            run = self._session.last_run
            self.seen["+".join(run.providers) + (" after a failover" if run.fallbacks else "")] += 1

    def _repeat(self, disturb, seed):
        chance = random.Random(f"{disturb.__name__} {seed}")
        while not self._calm.is_set():
            disturb(chance)

    def _pause(self, chance, longest):
        end = self._runs + chance.randint(1, longest)
        while self._runs < end and not self._calm.wait(0.02):
            pass

    def _observe(self, chance):
        match chance.choice(["tracer", "listener", "profile"]):
            case "tracer":
                levels = {"log_level": logging.DEBUG, "profile": ProfileLevel.KERNELS}
                with attach(os.getpid(), timeout=300, **levels) as attachment:
                    self._pause(chance, 20)
                    self.seen["traced"] += summarize(attachment.detach()).runs
            case "listener":
                with listen(self):
                    self._pause(chance, 50)
            case "profile":
                with self._session.profile(self._folder / "trace.json"):
                    self._pause(chance, 20)
                self.seen["profiled"] += summarize(read_trace(self._folder / "trace.json")).runs
        self._pause(chance, 50)

    def _switch(self, chance):
        for providers in (["chip", "cpu"], ["cpu"]):
            self._session.set_providers(providers)
            self.seen["switches"] += 1
            self._pause(chance, 300)

    def _fail(self, chance):
        self._pause(chance, 150)
        self._chip.is_failing = True
        self._pause(chance, 50)
        self._chip.is_failing = False

    def _misuse(self, chance):
        feeds = sentences(1, LONGEST)
        with pytest.raises(epkit.InvalidInput):
            self._session.run(None, feeds | {"input_ids": feeds["input_ids"] + 10**6})
        options = epkit.RunOptions()
        threading.Timer(chance.uniform(0, 0.02), setattr, (options, "terminate", True)).start()
        with pytest.raises(epkit.Cancelled):  # noqa: PT012 - whichever run is under way by then
            while True:
                outputs = self._session.run(None, feeds, options)
                assert relative_error(outputs, self._expected[LONGEST]) <= TOLERANCE
        self.seen["cancelled"] += 1
        self._pause(chance, 100)


@pytest.mark.filterwarnings("ignore::epkit.FallbackWarning")
def test_ten_thousand_runs_in_a_storm(tmp_path):
    path, chip = prepare(MODELS["minilm"]), Chip()
    oracle = onnxruntime_session(path)
    expected = {length: oracle.run(None, sentences(1, length)) for length in range(1, LONGEST + 1)}
    del oracle
    options = epkit.SessionOptions(retry_delay=0.05, max_retry_delay=0.2)
    with registered(chip=chip), epkit.InferenceSession(path, options, ["cpu"]) as session:
        storm, lulls = Storm(session, chip, expected, tmp_path), []
        for number in range(ROUNDS):
            storm.round(number)
            session.set_providers(["cpu"])
            lulls.append(usage())
            print(f"\nafter {(number + 1) * RUNS_PER_ROUND} runs: {lulls[-1]}", end="")
    print(f"\n{dict(storm.seen)}")
    for thing in HAPPENINGS:
        assert storm.seen[thing] >= 5, thing
    # malloc keeps some of what eight threads have freed, so lulls differ. A leak lifts them all.
    early, late = lulls[1 : ROUNDS // 2], lulls[ROUNDS // 2 :]
    assert_flat(max(early), min(late), 16 * MIB)
