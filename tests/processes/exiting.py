"""Ends while daemon threads are busy with sessions: `python -m tests.processes.exiting`."""

import logging
import os
import random
import sys
import threading
import time
import warnings

import numpy as np

import epkit
from core.tests.support import Flaky, model
from epkit import sdk
from epkit.diagnostics import ProfileLevel, attach, listen

STATUS = 7
MODEL = model("""g (float[n, n] x, int64 trips) => (float[n, n] y) {
    s = Loop(trips, "", x) <body = b (i, c, v) => (c, u) { u = MatMul(v, x) }>
    y = Neg(s)
}""").SerializeToString()


class Listener:
    @sdk.hookimpl
    def epkit_event(self, event):
        repr(event)


def run(session, size, trips=1):
    identity = np.eye(size, dtype=np.float32)
    (y,) = session.run(None, {"x": identity, "trips": np.array(trips)})
    assert np.array_equal(y, -identity)


def keep(work):
    """Have a daemon thread do `work` again and again, and return once it has begun."""
    begun = threading.Event()

    def repeat():
        while True:
            begun.set()
            work()

    threading.Thread(target=repeat, daemon=True).start()
    begun.wait()


def main(seed, trace):
    warnings.simplefilter("ignore", epkit.FallbackWarning)
    logging.getLogger("epkit").addHandler(logging.NullHandler())
    chip = Flaky({"Neg"})
    epkit.register_provider("chip", chip)
    session = epkit.InferenceSession(MODEL, providers=["cpu"])
    failing = epkit.InferenceSession(
        MODEL, epkit.SessionOptions(retry_delay=0.001), ["chip", "cpu"]
    )
    chip.fault = epkit.DeviceError
    session.start_profiling(trace, level=ProfileLevel.RUNS)
    run(session, 2)
    listen(Listener())
    attachment = attach(os.getpid(), timeout=60)

    keep(lambda: run(session, 2))
    keep(lambda: run(session, 200))
    keep(lambda: run(session, 200, trips=2**62))
    keep(lambda: run(failing, 2))
    keep(lambda: run(epkit.InferenceSession(MODEL, providers=["cpu"]), 2))
    keep(lambda: session.set_providers(["cpu"]))
    threading.Thread(target=list, args=[attachment.events()], daemon=True).start()
    time.sleep(random.Random(seed).uniform(0, 0.2))
    sys.exit(STATUS)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
