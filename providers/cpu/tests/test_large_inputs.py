"""Large inputs are not copied into wider types, and long kernels can be stopped."""

import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from cpu_testing import assert_same, cpu_session, graph_model, node_model, run_node
from process_memory import peak_bytes

import epkit
from tests.systems import not_on_windows

BYTE_CONSTANTS = {
    "one": np.int64([1]),
    "corner": np.int64([[0, 0, 0, 0]]),
    "update": np.uint8([1]),
    "step": np.float32(1),
    "zero": np.uint8(0),
}


@not_on_windows("Windows cannot reset a process's peak of memory")
@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer has replaced malloc")
@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        ("y = ReduceMax (x, one)", np.uint8),
        ("y = ReduceMin (x, one)", np.int8),
        ("y = ReduceMax (x, one)", bool),
        ("y = ArgMax <axis = 1> (x)", np.uint8),
        ("y = ArgMin <axis = 3> (x)", np.int8),
        ("y, places = TopK <axis = 1> (x, one)", np.uint8),
        ('y = ScatterND <reduction = "add"> (x, corner, update)', np.uint8),
        ("y = com.microsoft.QLinearGlobalAveragePool (x, step, zero, step, zero)", np.uint8),
    ],
)
def test_bytes_are_reduced_as_bytes(node, dtype):
    feeds = {"x": np.ones((1, 64, 512, 512), dtype)}
    with cpu_session(graph_model([onnx.parser.parse_node(node)], feeds, BYTE_CONSTANTS)) as session:
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before = peak_bytes()
        session.run(None, feeds)
        assert peak_bytes() - before < 2 * feeds["x"].nbytes


def test_narrow_integers_keep_their_whole_range():
    x = np.int8([[-128, 127, -1], [0, -128, 127]])
    assert_same(run_node("ReduceMin", x, np.int64([1]), keepdims=0), [np.int8([-128, -128])])
    values, places = run_node("TopK", x, np.int64([2]), outputs=2)
    assert (values.tolist(), places.tolist()) == ([[127, -1], [127, 0]], [[1, 2], [2, 0]])
    assert_same(run_node("Unique", x), [np.int8([-128, -1, 0, 127])])
    large = np.full(4, 2**31 - 1, np.int32)
    assert_same(run_node("ReduceMean", large), [large[:1]])


def test_a_sum_of_bools_does_not_wrap_around():
    places, truths = np.zeros(256, np.int64), np.ones(256, bool)
    (y,) = run_node("ScatterElements", np.zeros(2, bool), places, truths, reduction="add")
    assert y.tolist() == [True, False]


@not_on_windows("Windows has no timer of processor time that sends signals")
@pytest.mark.parametrize("op", ["TopK", "Unique"])
def test_a_sort_looks_for_the_signal_to_stop(op):
    """Python's handlers run only when the kernel looks, and this one waits for its fourth call."""
    x = np.random.default_rng(0).random(30_000_000, np.float32)
    inputs = (x, np.int64([len(x)])) if op == "TopK" else (x,)
    model, feeds = node_model(op, *inputs, outputs=2)
    options, calls = epkit.RunOptions(), []

    def count(*_):
        calls.append(None)
        options.terminate = len(calls) >= 4

    previous = signal.signal(signal.SIGVTALRM, count)
    try:
        with cpu_session(model) as session:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
            with pytest.raises(epkit.Cancelled):
                session.run(None, feeds, options)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
