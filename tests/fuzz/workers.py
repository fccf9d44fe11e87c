"""Runs trials in a child process under caps on memory and time, and outlives its crashes."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import traceback
from pathlib import Path

_FORK = multiprocessing.get_context("fork")


def run_capped(trial, count, *, seconds, memory_bytes):
    """Yield `(index, outcome, detail)` for each of `trial(0)` to `trial(count - 1)`.

    `trial` returns the outcome and the detail. Otherwise the outcome is "exception", "crash" or
    "hang". `memory_bytes` is how much a child may add to its address space; `None` lifts the cap.
    """
    index = 0
    while index < count:
        receiver, sender = _FORK.Pipe(duplex=False)
        child = _FORK.Process(
            target=_work, args=(trial, range(index, count), sender, seconds, memory_bytes)
        )
        child.start()
        sender.close()
        try:
            while index < count:
                if not receiver.poll(10 * seconds):  # Stuck without using the processor.
                    yield index, "hang", f"no answer in {10 * seconds} s"
                    break
                try:
                    yield index, *receiver.recv()
                except EOFError:
                    child.join()
                    yield index, *_cause_of_death(child.exitcode, seconds)
                    break
                index += 1
            index += 1
        finally:
            child.kill()
            child.join()
            receiver.close()


def _work(trial, indices, sender, seconds, memory_bytes):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if memory_bytes is not None:
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (in_use + memory_bytes,) * 2)
    for index in indices:
        # Processor time, so that a busy machine does not turn a slow trial into a hang.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            sender.send(trial(index))
        except Exception:
            sender.send(("exception", traceback.format_exc(limit=-3)))


def _cause_of_death(exit_code, seconds):
    if exit_code == -signal.SIGPROF:
        return "hang", f"still computing after {seconds} s"
    if exit_code < 0:
        return "crash", signal.Signals(-exit_code).name
    return "crash", f"exit status {exit_code}"
