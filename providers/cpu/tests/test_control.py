import collections
import os
import threading

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    cpu_session,
    examples,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
    text_model,
)
from hypothesis import given, strategies as st
from process_memory import resident_bytes
from tensor_strategies import ints

import epkit
import epkit.diagnostics
from epkit.sdk import events

# The body reads `x` both as a capture and as the first carried value, which it may overwrite.
LOOP = text_model("""
g (int64 trips, bool go, int64 last, float[3] input) => (float[3] y, float[N, 3] all) {
    x = Neg(input)
    y, all = Loop(trips, go, x) <body = b (int64 i, bool c, float[3] v)
                                          => (bool more, float[3] next, float[3] seen) {
        more = Less(i, last)
        seen = Identity(v)
        twice = Add(v, v)
        next = Add(twice, x)
    }>
}""")


def check(model, **feeds):
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    assert_same(run_cpu(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("trips", "go", "last"),
    [(1, True, 9), (11, True, 99), (2**62, True, 5), (0, True, 1), (5, False, 9)],
)
def test_loop(trips, go, last):
    check(LOOP, trips=trips, go=go, last=last, input=normal(3))


@pytest.mark.parametrize("flag", [True, False])
def test_nested_branches_capture_from_every_level(flag):
    model = text_model("""g (bool flag, float[3] x, float[3] z) => (float[3] y, float[3] n) {
        n = Neg(x)
        y = If(flag) <
            then_branch = t () => (float[3] a) {
                m = Mul(n, z)
                a = If(flag) <then_branch = tt () => (float[3] b) { b = Add(m, n) },
                              else_branch = te () => (float[3] c) { c = Identity(x) }>
            },
            else_branch = e () => (float[3] d) { d = Abs(n) }>
    }""")
    check(model, flag=flag, x=normal(3), z=normal(3, seed=1))


def test_a_loop_builds_a_sequence():
    model = text_model("""g (int64 trips, bool go, float[2] x) => (float[N, 2] y) {
        empty = SequenceEmpty()
        full = Loop(trips, go, empty) <body = b (int64 i, bool c, seq(float[2]) s)
                                                => (bool more, seq(float[2]) next) {
            more = Identity(c)
            scale = Cast<to = 1>(i)
            item = Mul(x, scale)
            next = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(full)
    }""")
    check(model, trips=50, go=True, x=normal(2))


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="ASan holds on to freed memory")
def test_memory_stays_flat_in_a_long_loop():
    model = text_model("""g (int64 trips, float[N] x) => (float[N] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[N] v) => (bool more, float[N] next) {
            more = Identity(c)
            both = Concat<axis = 0>(v, x)
            left, right = Split<num_outputs = 2>(both)
            next = Add(left, right)
        }>
    }""")
    x = np.ones(4096, np.float32)
    with cpu_session(model) as session:
        before = resident_bytes()
        (y,) = session.run(None, {"trips": np.array(30_000), "x": x})
        assert resident_bytes() - before < 50 << 20  # The rounds write 1,400 MB in all.
    assert_same(y, x * 30_001, 0)


def test_a_long_loop_does_not_fill_memory_with_its_profile(caplog):
    model = text_model("""g (int64 trips, float[1] x) => (float[1] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool c, float[1] v) => (bool c, float[1] next) {
            next = Add(v, x)
        }>
    }""")
    x = np.ones(1, np.float32)
    kernels = collections.Counter()

    class Counter:
        @epkit.sdk.hookimpl
        def epkit_listen(self, control):
            control.set_interest(events.Interest(profile=epkit.sdk.ProfileLevel.KERNELS))

        @epkit.sdk.hookimpl
        def epkit_event(self, event):
            if isinstance(event, events.KernelsFinished):
                kernels.update(span.name for span in event.spans)

    with cpu_session(model) as session, epkit.diagnostics.listen(Counter()):
        (y,) = session.run(None, {"trips": np.array(200_007), "x": x})
    assert_same(y, x * 200_008, 0)
    assert kernels == {"Add": 200_000, "Loop": 1}
    assert "7 kernel events were past a run's limit" in caplog.text


def test_an_endless_loop_can_be_terminated():
    model = text_model("""g (float[1] x) => (float[1] y) {
        y = Loop("", "", x) <body = b (int64 i, bool c, float[1] v) => (bool c, float[1] v) {}>
    }""")
    options = epkit.RunOptions()
    with cpu_session(model) as session:
        threading.Timer(0.05, setattr, (options, "terminate", True)).start()
        with pytest.raises(epkit.Error, match="terminated"):
            session.run(None, {"x": normal(1)}, options)


def test_a_scan_output_must_keep_its_shape():
    model = text_model("""g (int64 trips) => (int64[N, M] y) {
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool c, int64[M] part) {
            zero = Constant<value_int = 0>()
            one = Constant<value_int = 1>()
            part = Range(zero, i, one)
        }>
    }""")
    with pytest.raises(epkit.InvalidInput, match=r"changes from int64\[0\] to int64\[1\]"):
        run_cpu(model, {"trips": np.array(2)})


SCAN_BODY = """body = b (float[2] s, float[2] u, float[2] v) => (float[2] next, float[2] out) {
    product = Mul(s, u)
    next = Add(product, v)
    out = Neg(next)
}"""


@examples(24)
@given(st.lists(st.integers(0, 1), min_size=6, max_size=6))
def test_scan_along_any_axis_in_either_direction(flags):
    model = text_model(f"""g (float[2] s0, float[A, B] p, float[C, D] q)
                             => (float[2] last, float[E, F] y) {{
        last, y = Scan(s0, p, q) <num_scan_inputs = 2, scan_input_axes = {flags[:2]},
            scan_input_directions = {flags[2:4]}, scan_output_axes = [{-flags[4]}],
            scan_output_directions = [{flags[5]}], {SCAN_BODY}>
    }}""")
    p, q = (np.moveaxis(normal(5, 2, seed=i), 0, flags[i]).copy() for i in range(2))
    check(model, s0=normal(2), p=p, q=q)


def test_scan_of_nothing_and_of_unequal_lengths():
    model = text_model(f"""g (float[2] s0, float[A, 2] p, float[B, 2] q)
                             => (float[2] last, float[C, 2] y) {{
        last, y = Scan(s0, p, q) <num_scan_inputs = 2, {SCAN_BODY}>
    }}""")
    feeds = {"s0": normal(2), "p": normal(0, 2), "q": normal(0, 2)}
    assert_same(run_cpu(model, feeds), [normal(2), normal(0, 2)])
    with pytest.raises(epkit.InvalidInput, match="differ in length: 0 and 3"):
        run_cpu(model, feeds | {"q": normal(3, 2)})


def test_batched_scan_of_opset_8():
    graph = f"""g (int64[3] lengths, float[3, 2] s0, float[3, 4, 2] p, float[3, 4, 2] q)
                  => (float[3, 2] last, float[3, 4, 2] y) {{
        last, y = Scan(lengths, s0, p, q) <num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}>
    }}"""
    model = text_model(graph, opset=8)
    feeds = {"s0": normal(3, 2), "p": normal(3, 4, 2), "q": normal(3, 4, 2, seed=1)}
    check(model, lengths=ints(4, 4, 4), **feeds)
    last, y = run_cpu(model, feeds | {"lengths": ints(0, 1, 4)})
    first = feeds["s0"][1] * feeds["p"][1, 0] + feeds["q"][1, 0]
    assert_same([last[0], last[1], y[1, 0]], [feeds["s0"][0], first, -first])
    assert not y[0].any()
    assert not y[1, 1:].any()
    with pytest.raises(epkit.InvalidInput, match="length of 5"):
        run_cpu(model, feeds | {"lengths": ints(0, 5, 4)})


SEQUENCES = text_model("""
g (float[A, B] x, int64 size, int64 at) => (seq(float[C, D]) parts, float[E, F] y, int64 n) {
    parts = SplitToSequence<axis = 1>(x, size)
    item = SequenceAt(parts, at)
    longer = SequenceInsert(parts, x, at)
    shorter = SequenceErase(longer)
    scaled = SequenceMap(shorter, item) <body = b (float[G, H] e, float[I, J] k)
                                                  => (float[G, H] r) {
        top = ReduceMax(k)
        r = Mul(e, top)
    }>
    y = ConcatFromSequence<axis = -1>(scaled)
    n = SequenceLength(longer)
}""")


@pytest.mark.parametrize(("size", "at"), [(1, 0), (2, -1), (3, 1), (9, -1)])
def test_sequences(size, at):
    check(SEQUENCES, x=normal(2, 7), size=size, at=at)


@pytest.mark.parametrize(
    ("size", "at", "cause"), [(0, 0, "must be positive"), (4, 2, "index 2 is out of range")]
)
def test_bad_positions_in_sequences(size, at, cause):
    with pytest.raises(epkit.InvalidInput, match=cause):
        run_cpu(SEQUENCES, {"x": normal(2, 7), "size": np.array(size), "at": np.array(at)})


def test_splitting_may_drop_the_axis():
    x = normal(2, 3)
    assert_same(run_node("SplitToSequence", x, axis=1, keepdims=0), [list(x.T)])


def test_an_absent_optional_has_no_element():
    model = text_model("g (optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }")
    assert_same(run_cpu(model, {"x": normal(2)}), [normal(2)])
    with pytest.raises(epkit.InvalidInput, match="absent"):
        run_cpu(model, {"x": None})
