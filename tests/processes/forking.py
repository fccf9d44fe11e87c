"""Forks again and again while other threads use a session: `python -m tests.processes.forking`.

It prints how many of the forks came while one of those threads was at work.
"""

import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import epkit
from core.tests.support import Flaky, model
from epkit.diagnostics import ProfileLevel, attach

TIMEOUT = 60
MODEL = model("g (float[n, n] x) => (float[n, n] y) { s = MatMul(x, x)  y = Neg(s) }")

stopping = threading.Event()
at_work = set()
chip = Flaky({"Neg"})


def check_run(session, size=200):
    (y,) = session.run(None, {"x": np.full((size, size), 2, np.float32)})
    assert y.shape == (size, size)
    assert (y == -4 * size).all()


def check_profiled_run(session):
    with session.profile() as profile:
        check_run(session)
    assert profile.summary().runs == 1
    assert {event["pid"] for event in profile.events} == {os.getpid()}


def profile_a_run(session):
    with session.profile():
        check_run(session)


def fail_over(session):
    session.set_providers(["chip", "cpu"])
    chip.fault = epkit.DeviceError
    check_run(session, 8)
    chip.fault = None


def repeat(work, session):
    while not stopping.is_set():
        at_work.add(threading.get_ident())
        work(session)
        at_work.discard(threading.get_ident())


def be_the_child(session):
    """Never returns. The exit status is 0 or 1 for a fork between runs or within one."""
    status = 2
    try:
        check_run(session)
        check_profiled_run(session)
        with ThreadPoolExecutor(1) as thread:  # It may get the id of a thread that held a lock.
            thread.submit(fail_over, session).result()
        with epkit.InferenceSession(MODEL, providers=["cpu"]) as another:
            check_run(another)
        session.close()
        status = int(bool(at_work))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def fork_once(session):
    if (pid := os.fork()) == 0:
        be_the_child(session)
    check_run(session)
    for _ in range(100 * TIMEOUT):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            assert code in (0, 1), f"the child ended with status {code}"
            return code
        time.sleep(0.01)
    os.kill(pid, signal.SIGABRT)  # It then shows where it is stuck.
    os.waitpid(pid, 0)
    raise TimeoutError("the child is stuck")


def main(activity, forks):
    faulthandler.enable()
    warnings.simplefilter("ignore", epkit.FallbackWarning)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    epkit.register_provider("chip", chip)
    session = epkit.InferenceSession(MODEL, providers=["cpu"])
    companion = {"running": check_run, "profiling": profile_a_run, "switching": fail_over}[activity]
    fail_over(session)  # Python cannot fork in the middle of another thread's import.
    session.set_providers(["cpu"])
    sys.setswitchinterval(1e-5)  # So that a fork can come at any line.
    chance = random.Random(0)
    with contextlib.ExitStack() as stack:
        if activity == "profiling":
            stack.enter_context(attach(os.getpid(), profile=ProfileLevel.KERNELS, timeout=TIMEOUT))
        threads = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(stopping.set)
        working = [threads.submit(repeat, work, session) for work in (check_run, companion)]
        interrupted = 0
        for _ in range(forks):
            time.sleep(chance.uniform(0, 0.002))
            interrupted += fork_once(session)
    for each in working:
        each.result()
    print(interrupted)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
