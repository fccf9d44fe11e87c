"""A plan serves other sizes than it was traced for, and then does just what a new one would."""

import logging

import cuda_decoders
import cuda_models
import numpy as np
import pytest
from cpu_testing import assert_same, cpu_session, graph_model, normal, run_onnxruntime, text_model
from cuda_testing import cuda_session
from test_random_graphs import RandomGraph

import epkit
from epkit_cuda import _plan_cache
from epkit_cuda._arguments import flattened
from epkit_cuda._lowering import elementwise
from epkit_cuda._plan import Plan, _number
from epkit_cuda._tracing.tensors import Tensor


@pytest.fixture
def traces(caplog):
    """Gives the number of traces so far. A trace that cannot do with symbols fails the test."""
    caplog.set_level(logging.INFO, "epkit.provider.cuda")
    yield lambda: sum(record.msg.startswith("tracing") for record in caplog.records)
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING]


def launches_of(plan, numbers):
    """Each kernel with its geometry and its arguments. Buffers are numbered as they appear."""
    buffers = {}

    def plain(member):
        if not isinstance(member, Tensor):
            return _number(member, numbers)
        place = buffers.setdefault(member.buffer, len(buffers))
        return place, _number(member.offset, numbers), _number(member.buffer.nbytes, numbers)

    return [
        (each.kernel, [*map(plain, flattened((each.blocks, each.block, each.arguments)))])
        for each in plan._launches
    ]


def llama_feeds(random):
    batch, tokens, cached = (int(random.integers(1, most)) for most in (3, 80, 600))
    tokens, cached = (1, cached) if random.random() < 0.5 else (tokens, cached * (cached % 2))
    capacity = cached if random.random() < 0.5 else cached + tokens + 9
    past = np.zeros((batch, cuda_decoders.KEY_HEADS, capacity, cuda_decoders.DEPTH), np.float32)
    ones = np.ones((batch, cached + tokens), np.int64)
    return {"tokens": ones[:, :tokens], "mask": ones, "past.0.key": past, "past.0.value": past}


def gpt_feeds(random):
    feeds = cuda_models.prompt(np.float32, int(random.choice([1, random.integers(1, 30)])))
    shape = (1, cuda_models.HEADS, random.integers(30), cuda_models.WIDTH // cuda_models.HEADS)
    return feeds | {
        f"past{name}": np.zeros(shape, np.float32) for name in cuda_models.cache_names()
    }


def image_feeds(random):
    return {"image": np.zeros((random.integers(1, 4), 3, *random.integers(9, 70, 2)), np.float32)}


@pytest.mark.parametrize(
    ("model", "feeds_for"),
    [
        (lambda: cuda_decoders.llama(1), llama_feeds),
        (lambda: cuda_models.decoder(np.float32), gpt_feeds),
        (lambda: cuda_models.resnet(np.float32), image_feeds),
    ],
    ids=["llama", "gpt", "resnet"],
)
def test_a_reused_plan_launches_what_a_new_trace_would(
    model, feeds_for, monkeypatch, traces, small_gpu
):
    runs, random, find = [], np.random.default_rng(0), _plan_cache.PlanCache.fit

    def fit_and_trace_anew(cache, signature, trace):
        fit = find(cache, signature, trace)
        runs.append(fit.plan)
        assert launches_of(*fit) == launches_of(*find(type(cache)(), signature, trace)), signature
        return fit

    monkeypatch.setattr(_plan_cache.PlanCache, "fit", fit_and_trace_anew)
    monkeypatch.setattr(Plan, "_execute", lambda *_: None)
    with cuda_session(model()) as session:
        for _ in range(100):
            session.run(None, feeds_for(random))
    assert len(set(runs)) <= 50


# Each graph with the most traces that twelve lengths may take. `None` if each needs its own.
# The first length always has one to itself.
GRAPHS = {
    "concat": ("y = Concat<axis = 0>(x, x, x)", 2),
    "split": ("w = Concat<axis = 0>(x, x) y, z = Split<axis = 0, num_outputs = 2>(w)", 2),
    "slice": ("y = Slice(x, minus_three, huge, zero)", 2),
    "slice of weights": ("w = Slice(table, zero, rows, zero) y = Add(x, w)", 2),
    "reshape": ("s = Concat<axis = 0>(two, rows, minus_one) w = Reshape(x, s) y = Neg(w)", 2),
    "range": ("r = Squeeze(rows) y = Range(start, r, step)", 3),
    "pad": ("s = Concat<axis = 0>(rows, zero, two, zero) y = Pad(x, s)", 2),
    "fill": ("w = ConstantOfShape(rows) y = Exp(w)", 3),
    "mean by hand": ("f = Cast<to = 1>(rows) w = ReduceSum(x, zero) y = Div(w, f)", 2),
    "scan": ("y = CumSum(x, start)", 2),
    "last row": ("i = Sub(rows, two) y = Gather(x, i)", 2),
    "sizes as outputs": ("h = Div(rows, two) m = Mod(rows, two) y = Concat<axis = 0>(h, m)", 2),
    "size as an output": ("y = Size(x)", 2),
    "softmax across": ("y = Softmax<axis = 0>(x)", 8),
    "a narrow type": ("m = Mul(rows, rows) y = Cast<to = 3>(m)", 2),
    "a sum that wraps": ("y = Add(huge, rows)", None),
    "backwards": ("y = Slice(x, minus_one, minus_huge, zero, minus_one)", None),
    "sizes on the device": ("s = Shape(x) f = Cast<to = 1>(s) y = Softmax(f)", None),
    "resize": ('s = Concat<axis = 0>(two, rows) y = Resize(x, "", "", s)', None),
}
CONSTANTS = {"zero": 0, "two": 2, "minus_one": -1, "minus_three": -3}
CONSTANTS |= {"huge": 2**63 - 1, "minus_huge": -(2**63)}


def model_of(body):
    vectors = ", ".join(f"int64[1] {name} = {{{value}}}" for name, value in CONSTANTS.items())
    table = ", ".join(map(str, range(8 * 80)))
    return text_model(f"""g (float[n, 8] x) => (y)
        <{vectors}, int64 start = {{0}}, int64 step = {{3}}, float[80, 8] table = {{{table}}}>
        {{ rows = Shape<end = 1>(x) {body} }}""")


@pytest.mark.parametrize("name", GRAPHS)
def test_new_lengths_are_right_and_seldom_traced(name, traces):
    body, most_traces = GRAPHS[name]
    lengths = np.random.default_rng(0).permutation(np.arange(9, 80))[:12]
    with cuda_session(model_of(body)) as session, cpu_session(model_of(body)) as oracle:
        for length in lengths:
            feeds = {"x": normal(length, 8)}
            assert_same(session.run(None, feeds), oracle.run(None, feeds), 1e-4)
        assert traces() <= (most_traces or len(lengths))
        for length in (2, 3):  # Few conditions hold for these.
            feeds = {"x": normal(length, 8)}
            assert_same(session.run(None, feeds), oracle.run(None, feeds), 1e-4)


def test_a_size_that_is_fed_is_left_open_too(traces):
    model = text_model("g (int32 n) => (y) <int32 a = {1}, int32 b = {2}> { y = Range(a, n, b) }")
    with cuda_session(model) as session:
        for end in (20, 30, 41, 300, 7):
            (y,) = session.run(None, {"n": np.array(end, np.int32)})
            assert_same(y, np.arange(1, end, 2, np.int32), tolerance=0)
    assert traces() == 3  # The third is for a length that is no multiple of a pack.


def test_sizes_that_were_equal_may_part():
    model = text_model("g (float[n] a, float[m] b) => (y) { y = Concat<axis = 0>(a, b) }")
    with cuda_session(model) as session:
        for n, m in [(3, 3), (5, 5), (7, 7), (7, 9), (0, 9), (5, 0), (0, 0), (9, 7)]:
            a, b = normal(n), normal(m, seed=1)
            assert_same(session.run(None, {"a": a, "b": b}), [np.r_[a, b]], tolerance=0)


def test_sizes_that_do_not_fit_are_an_error_with_plain_numbers():
    model = text_model("g (float[n] a, int64[m] i) => (y) { b = Gather(a, i) y = Add(a, b) }")
    with cuda_session(model) as session:
        for n in (3, 5, 7):
            session.run(None, {"a": normal(n), "i": np.arange(n)})
        with pytest.raises(epkit.InvalidInput, match=r"an axis of size 9\b"):
            session.run(None, {"a": normal(9), "i": np.arange(9) + 1})
        with pytest.raises(epkit.InvalidInput, match=r"shapes \(7,\) and \(5,\)"):
            session.run(None, {"a": normal(7), "i": np.arange(5)})


def test_a_size_in_a_kernels_source_is_not_reused(monkeypatch, caplog):
    def lower(tracer, left, right):
        return tracer.apply(f"{{0}} + {left.shape[0]}", left)

    monkeypatch.setattr(elementwise, "add", lower)
    with cuda_session(text_model("g (float[n] x) => (y) { y = Add(x, x) }")) as session:
        for n in (3, 5, 7):
            assert session.run(None, {"x": np.zeros(n, np.float32)})[0].tolist() == [n] * n
    assert "traced again for each shape" in caplog.text


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_with_every_size_open(seed, monkeypatch, traces):
    def every_size(history, signature):
        return [[at] for at, entry in enumerate(signature) if type(entry) is int]

    monkeypatch.setattr(_plan_cache._History, "groups_after", every_size)
    graph = RandomGraph(seed)
    model = graph_model(graph.nodes, graph.feeds, graph.constants, outputs=graph.outputs)
    with cuda_session(model) as session:
        assert_same(session.run(None, graph.feeds), run_onnxruntime(model, graph.feeds), 1e-4)
