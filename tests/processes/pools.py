"""Serves from a pool: `python -m tests.processes.pools METHOD MODEL`.

It prints who served in the workers, then the warnings that they gave.
"""

import json
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import epkit
from core.tests.support import Host
from epkit.diagnostics import processes

WORKERS = 2

# At import, which the workers repeat unless they are forked.
epkit.register_provider("gpu", Host({"Neg"}, survives_fork=False))


def start(given, barrier):
    global session, all_at_work
    session, all_at_work = given, barrier


def serve(value):
    all_at_work.wait(60)  # So that each worker gets one task.
    with warnings.catch_warnings(record=True) as caught:
        (y,) = session.run(None, {"x": np.full((200, 200), value, np.float32)})
    assert (y == -200 * value**2).all()
    return os.getpid(), "+".join(session.last_run.providers), [str(w.message) for w in caught]


def main(method, path):
    context = multiprocessing.get_context(method)
    own = epkit.InferenceSession(path, providers=["gpu", "cpu"])
    start(own, context.Barrier(1))
    serve(1)
    arguments = own, context.Barrier(WORKERS)
    with ProcessPoolExecutor(WORKERS, context, start, arguments) as pool:
        pids, providers, warned = zip(*pool.map(serve, range(2, 2 + WORKERS)), strict=True)
        assert {each.pid for each in processes(timeout=60)} == {os.getpid(), *pids}
    assert serve(1)[1:] == ("gpu+cpu", [])
    print(json.dumps([providers, warned]))


if __name__ == "__main__":
    main(*sys.argv[1:])
