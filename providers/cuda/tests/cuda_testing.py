"""Running models on the CUDA provider, and seeing which kernels they launch."""

import collections
import contextlib
import logging

import numpy as np
from cpu_testing import assert_same, node_model, run_onnxruntime

import epkit
from epkit.sdk import get_logger
from epkit_cuda import epkit_log

FLOATS = (np.float32, np.float16)
TOLERANCES = {np.float32: 2e-5, np.float16: 4e-3}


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


def run_cuda(model, feeds, **options):
    """The outputs, and the kernels that were launched for them."""
    with cuda_session(model, **options) as session, launches() as calls:
        outputs = session.run(None, feeds)
    return outputs, sum(calls, collections.Counter())


def widened(array):
    return array.astype(np.float32) if getattr(array, "dtype", None) == np.float16 else array


def check_node(op, *inputs, oracle=run_onnxruntime, tolerance=None, options=None, **arguments):
    """Compare one node with an oracle that computes in float32. Gives the kernels launched."""
    outputs, kernels = run_cuda(*node_model(op, *inputs, **arguments), **options or {})
    expected = oracle(*node_model(op, *map(widened, inputs), **arguments))
    tolerance = tolerance or TOLERANCES.get(inputs[0].dtype.type, 0)
    assert_same(list(map(widened, outputs)), list(expected), tolerance)
    return kernels
