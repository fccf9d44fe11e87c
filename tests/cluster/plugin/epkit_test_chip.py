"""A provider that every node has installed, and whose device only some have.

The device is a folder, named by `TEST_CHIP`. The first worker to reach its third run leaves its
process id there and hangs, so that a test can kill it in the middle of a batch.
"""

import itertools
import os
import threading
from pathlib import Path

import numpy as np

from epkit import sdk


@sdk.hookimpl
def epkit_devices():
    if "TEST_CHIP" not in os.environ:
        return sdk.Unavailable("this machine has no chip", "use one that has")
    return [sdk.Device("test chip", kind="npu")]


@sdk.hookimpl
def epkit_capability(nodes):
    for node in nodes:
        yield sdk.Claim(node) if node.op == "Tanh" else sdk.Refusal(node, "it only has Tanh")


@sdk.hookimpl
def epkit_compile(partition):
    runs, victim = itertools.count(1), Path(os.environ["TEST_CHIP"], "victim")

    def run(inputs, context):
        if next(runs) == 3 and not victim.is_symlink():
            victim.symlink_to(str(os.getpid()))  # Unlike a file, a link appears with its contents.
            threading.Event().wait()
        return [np.tanh(inputs[0])]

    return run
