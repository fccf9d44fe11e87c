"""A long-lived process that enables nothing. Each line of input calls one of its functions."""

import json
import multiprocessing
import os
import sys
import threading
import time
import warnings

import numpy as np

import epkit
from epkit_platform import count_descriptors, thread_ids
from tests.diagnostics import support

chip = support.register()
session = support.open_session()
expected = session.run(None, support.FEEDS)[0]
stopping = threading.Event()
threads = []
right, wrong = [], []


def run(count):
    for _ in range(count):
        (result,) = session.run(None, support.FEEDS)
        (right if np.array_equal(result, expected) else wrong).append(None)
    return {"right": len(right), "wrong": len(wrong)}


def serve(count):
    def loop():
        while not stopping.wait(0.002):
            try:
                run(1)
            except BaseException:
                wrong.append(None)
                raise

    threads.extend(threading.Thread(target=loop, daemon=True) for _ in range(count))
    for thread in threads:
        thread.start()


def stop_serving():
    stopping.set()
    for thread in threads:
        thread.join()
    return run(0)


def levels():
    return {"log": chip.log_levels[-1], "profile": [0, *chip.profile_levels][-1]}


def resources():
    # A finished vendor thread can linger in /proc for a moment, so callers poll.
    return [len(thread_ids()), count_descriptors()]


def fail_over():
    chip.failure = epkit.DeviceLost("the chip fell off the bus")
    with warnings.catch_warnings(action="ignore"):
        return run(1)


def enable_profiling(prefix):
    global session
    options = epkit.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, prefix
    session = support.open_session(options=options)


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def end_profiling():
    try:
        return session.end_profiling()
    except epkit.Error as error:
        return f"{type(error).__name__}: {error}"


def fork(runs):
    """Fork a child that runs, and then lives until it is killed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pid = os.fork()
    if pid == 0:
        run(runs)
        time.sleep(120)
        os._exit(0)
    return {"pid": pid, "warnings": [str(warning.message) for warning in caught]}


def fork_and_exit(runs):
    if (pid := os.fork()) == 0:
        run(runs)
        sys.exit()
    return os.waitpid(pid, 0)[1]


def profile_in_worker(path):
    def work():
        session.start_profiling(path)
        run(3)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    return worker.exitcode


def pretend_to_be_another_user():
    os.geteuid = lambda: os.getuid() + 1


def close():
    session.close()


print(os.getpid(), flush=True)
for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(json.dumps(globals()[name](*arguments)), flush=True)
