"""If, Loop and Scan as core drives them."""

import signal
import threading

import numpy as np
import pytest

import epkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import sdk

IF = model("""g (bool c, float[N] x) => (float[N] y, float[N] z) <float[1] w = {7}> {
    [branch] y, z = If(c) <
        then_branch = t () => (float[N] a, float[N] b) { [neg] a = Neg(x) b = Identity(x) },
        else_branch = e () => (float[N] p, float[N] q) { [add] p = Add(x, w) q = Abs(p) }>
}""")

LOOP = model("""g (int64 n, bool c, float[N] x, float limit)
    => (float[N] y, float[T, N] all, int64[T] is) {
    [loop] y, all, is = Loop(n, c, x) <body = b (int64 i, bool going, float[N] v)
        => (bool more, float[N] next, float[N] seen, int64 j) {
        next = Add(v, x)
        seen = Neg(next)
        total = MatMul(next, next)
        more = Less(total, limit)
        j = Identity(i)
    }>
}""")

NESTED = model("""g (int64 n, float[N] x) => (float[N] y) <int64 two = {2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] v) => (bool c2, float[N] next) {
        c2 = Identity(c)
        early = Less(i, two)
        next = If(early) <
            then_branch = t () => (float[N] a) { a = Add(v, x) },
            else_branch = e () => (float[N] m) { m = Mul(v, x) }>
    }>
}""")


def scan(attributes):
    return model(f"""g (float[N] s, float[A, B] a, float[A, B] b)
        => (float[N] last, float[C, D] all) {{
        last, all = Scan(s, a, b) <num_scan_inputs = 2, {attributes},
            body = b (float[N] v, float[N] p, float[N] q) => (float[N] next, float[N] seen) {{
            t = Mul(v, p) next = Sub(t, q) seen = Neg(next)
        }}>
    }}""")


SCAN_8 = model(
    """g (int64[2] n, float[2, 2] s, float[2, 3, 2] a) => (float[2, 2] last, float[2, 3, 2] all) {
    last, all = Scan(n, s, a) <num_scan_inputs = 1, directions = [1],
        body = b (float[2] v, float[2] p) => (float[2] next, float[2] seen) {
        next = Sub(p, v) seen = Neg(next)
    }>
}""",
    opset=8,
)

GRID = np.arange(6, dtype=np.float32).reshape(3, 2)


def loop_feeds(n, c=True, limit=1e9):
    return {"n": np.array(n), "c": np.array(c), "x": floats(1, 2), "limit": np.array(limit, "f")}


CASES = [
    (IF, {"c": np.array(True), "x": floats(1, -9)}),
    (IF, {"c": np.array(False), "x": floats(1, -9)}),
    (LOOP, loop_feeds(3)),
    (LOOP, loop_feeds(9, limit=40)),
    (NESTED, {"n": np.array(4), "x": floats(2, 3)}),
    (NESTED, {"n": np.array(0), "x": floats(2, 3)}),
    (scan("scan_input_directions = [0, 1]"), {"s": floats(1, 2), "a": GRID, "b": GRID}),
    (
        scan("scan_input_axes = [1, -1], scan_output_axes = [-1], scan_output_directions = [1]"),
        {"s": floats(1, 2, 3), "a": GRID, "b": GRID + 1},
    ),
    (SCAN_8, {"n": np.array([3, 3]), "s": GRID[:2], "a": np.stack([GRID, -GRID])}),
]


@pytest.mark.parametrize("kind", [Host, Accelerator])
@pytest.mark.parametrize(("proto", "feeds"), CASES)
def test_results_are_onnxruntimes(register, monkeypatch, proto, feeds, kind):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime = pytest.importorskip("onnxruntime")
    register("bodies", kind())
    results = epkit.InferenceSession(proto, providers=["bodies"], strict=True).run(None, feeds)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
        assert result.flags.writeable
        assert not any(np.shares_memory(result, feed) for feed in feeds.values())


@pytest.fixture
def host(register):
    return register("host", Host())


@pytest.mark.parametrize("feeds", [loop_feeds(0), loop_feeds(-1), loop_feeds(3, c=False)])
def test_a_loop_of_no_trips(host, feeds):
    y, seen, counters = epkit.InferenceSession(LOOP, providers=["host"]).run(None, feeds)
    assert y.tolist() == [1, 2]
    assert (seen.shape, seen.dtype, counters.shape, counters.dtype) == ((0, 0), "f", (0,), np.int64)


def test_scan_8_pads_short_rows(host):
    session = epkit.InferenceSession(SCAN_8, providers=["host"])
    feeds = {"n": [2, 0], "s": GRID[:2], "a": np.stack([GRID, -GRID])}
    last, seen = session.run(None, feeds)
    assert last.tolist() == [[-2, -1], [2, 3]]
    assert seen.tolist() == [[[-2, -2], [2, 1], [0, 0]], [[0, 0]] * 3]
    with pytest.raises(epkit.InvalidInput, match="sequence_lens"):
        session.run(None, feeds | {"n": [4, 0]})


def test_bad_inputs_to_control_flow_name_the_node(host):
    session = epkit.InferenceSession(scan("scan_input_axes = [0, 1]"), providers=["host"])
    with pytest.raises(epkit.InvalidInput, match="differ in length"):
        session.run(None, {"s": floats(1, 2), "a": GRID, "b": GRID})

    growing = model("""g (int64[K] n, float[N] x) => (float[M] y, int64[T, 1, L] all) {
        [loop] y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[A] v)
            => (bool c, float[B] next, int64[1, C] seen) { next = Relu(x) seen = NonZero(v) }>
    }""")
    session = epkit.InferenceSession(growing, providers=["host"])
    with pytest.raises(epkit.InvalidInput, match=r"node 'loop'.*changes shape"):
        session.run(None, {"n": [2], "x": floats(1, -1)})
    with pytest.raises(epkit.InvalidInput, match=r"node 'loop'.*trip count must be one element"):
        session.run(None, {"n": [2, 2], "x": floats(1)})


def test_an_earlier_provider_keeps_the_body_nodes_that_it_can_take(register):
    register("npu", Host({"Neg"}))
    whole = register("whole", Host())
    whole.judge = lambda graph, node: sdk.Claim(node)
    session = epkit.InferenceSession(IF, providers=["npu", "whole"], strict=True)
    placement = session.placement
    assert placement.node("branch").provider is None
    assert (placement.node("neg").provider, placement.node("neg").parent) == ("npu", "branch")
    assert placement.node("add").provider == "whole"
    session.run(None, {"c": False, "x": floats(1)})
    assert session.last_run.providers == ("whole",)

    register("idle", Host(()))
    with pytest.warns(epkit.FallbackWarning, match="'idle' took none"):
        placement = epkit.InferenceSession(IF, providers=["idle", "whole"]).placement
    assert [(node.name, node.provider) for node in placement.nodes] == [("branch", "whole")]


def test_what_a_loop_carries_and_captures_stays_on_the_device(register):
    npu = register("npu", Accelerator({"Add"}))
    doubling = model("""g (int64 n, float[N] x, float[N] step) => (float[N] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[N] v) => (bool c, float[N] next) {
            next = Add(v, step)
        }>
    }""")
    session = epkit.InferenceSession(doubling, providers=["npu"], strict=True)
    assert session.run(None, {"n": 10, "x": floats(1), "step": floats(2)})[0].tolist() == [21]
    assert (npu.counts["upload"], npu.counts["download"]) == (2, 1)
    assert [copy.target for copy in session.placement.copies] == ["npu", "npu", "host"]


ENDLESS = model("""g (int64 n, float[1] x) => (float[1] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool c, float[1] v) {}>
}""")


def test_terminate_stops_a_loop_and_the_session_stays_usable():
    session, options = epkit.InferenceSession(ENDLESS, strict=True), epkit.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(epkit.Cancelled):
        session.run(None, {"n": 2**62, "x": floats(1)}, options)
    with pytest.raises(epkit.Cancelled):
        session.run(None, {"n": 0, "x": floats(1)}, options)
    options.terminate = False
    assert session.run(None, {"n": 2, "x": floats(1)}, options)[0].tolist() == [1]


def test_ctrl_c_passes_through_and_the_session_still_closes(host):
    session = epkit.InferenceSession(NESTED, providers=["host"])
    host.before_run = lambda partition: (
        host.counts["run"] == 5 and signal.raise_signal(signal.SIGINT)
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"n": 2**62, "x": floats(1)})
    finally:
        signal.signal(signal.SIGINT, previous)
    session.close()
    assert host.log[-1] == "close state"
