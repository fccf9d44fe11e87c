"""Running models on the CUDA provider, and seeing which kernels they launch."""

import collections
import contextlib
import logging

import numpy as np
from cpu_testing import assert_same, node_model, run_onnxruntime
from ml_dtypes import bfloat16

import epkit
from epkit.sdk import get_logger
from epkit_cuda import epkit_log

HALVES = (np.float16, bfloat16)
FLOATS = (np.float32, *HALVES)
TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3, bfloat16: 3e-2}


def cuda_session(model, *, pooled=False, optimize=True, **options):
    """Unless `pooled`, blocks have their exact sizes, so the stand-in sees a step out of bounds."""
    settings = epkit.SessionOptions()
    settings.enable_cpu_mem_arena = pooled
    if not optimize:
        settings.graph_optimization_level = epkit.GraphOptimizationLevel.ORT_DISABLE_ALL
    return epkit.InferenceSession(model, settings, providers=[("cuda", options)], strict=True)


class _LaunchLog(logging.Handler):
    def __init__(self):
        super().__init__()
        self.calls = []

    def emit(self, record):
        if record.msg == "run %d launches %s":
            self.calls.append(collections.Counter(record.args[1].split(", ")))


@contextlib.contextmanager
def launches():
    """A list that gets, for each call of a partition, how often it launched each kernel."""
    logger, handler = get_logger("cuda"), _LaunchLog()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    epkit_log(logging.DEBUG)
    try:
        yield handler.calls
    finally:
        epkit_log(logging.WARNING)
        logger.setLevel(level)
        logger.removeHandler(handler)


def run_cuda(model, feeds, *, blocks=None, **options):
    """The outputs, and the kernels that were launched for them.

    A dictionary given as `blocks` gets the number of blocks that each kernel had.
    """
    with cuda_session(model, **options) as session, launches() as calls:
        if blocks is None:
            outputs = session.run(None, feeds)
        else:
            with session.profile() as profile:
                outputs = session.run(None, feeds)
            blocks.update(launched_blocks(profile))
    return outputs, sum(calls, collections.Counter())


def launched_blocks(profile):
    """The name and the number of blocks of each launch."""
    spans = [event["args"] for event in profile.events if event.get("cat") == "Node"]
    return [(each["kernel"], each["details"]["blocks"]) for each in spans]


def low_bit_weights(
    depth, columns, *, bits=4, block=32, dtype=np.float32, zero_points=False, seed=0
):
    """The operands of MatMulNBits that follow its input, and its attributes."""
    random, blocks = np.random.default_rng(seed), -(-depth // block)
    operands = [
        random.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        (random.standard_normal((columns, blocks)) / 2**bits / np.sqrt(depth)).astype(dtype),
    ]
    if zero_points:
        operands.append(random.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8))
    return operands, {"K": depth, "N": columns, "bits": bits, "block_size": block}


def widened(array):
    return array.astype(np.float32) if getattr(array, "dtype", None) in HALVES else array


def check_node(op, *inputs, oracle=run_onnxruntime, tolerance=None, options=None, **arguments):
    """Compare one node with an oracle that computes in float32. Gives the kernels launched."""
    outputs, kernels = run_cuda(*node_model(op, *inputs, **arguments), **options or {})
    expected = oracle(*node_model(op, *map(widened, inputs), **arguments))
    tolerance = tolerance or TOLERANCES.get(outputs[0].dtype.type, 0)
    assert_same(list(map(widened, outputs)), list(expected), tolerance)
    return kernels
