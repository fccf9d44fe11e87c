"""Running, profiling, storing and loading a step list, on the host and on a device."""

import itertools
import struct
import subprocess
import sys
import weakref
import zlib

import numpy as np
import onnx
import pytest

import epkit_toolkit as toolkit
from core.tests.support import model
from epkit import errors, sdk
from libraries.toolkit.tests.tabled import Tabled, TabledDevice, graph_of, noise, session_on

PROFILED = sdk.ProfileLevel.KERNELS
FLATTENED = """g (float[n,m,2] x) => (y, rows) <int64[1] rest = {-1}, float[1] k = {3}> {
    [scale] a = Mul(x, k)
    [measure] rows = Shape<end = 1>(a)
    [join] shape = Concat<axis = 0>(rows, rest)
    [flatten] b = Reshape(a, shape)
    [size] count = Size(x)
    [cast] real = Cast<to = 1>(count)
    [weigh] y = Mul(b, real) }"""


def reshape(x, shape=None, *, node):
    return x.reshape(toolkit.reshaped(node, x.shape, shape))


def host_table(**kernels):
    usual = {"Mul": np.multiply, "Neg": np.negative, "Identity": lambda x: x, "Reshape": reshape}
    return toolkit.SupportTable(usual | kernels, opset=21)


def device_table():
    def view(x, shape, *, state, node):
        alias = state.tensor(x.read(state).reshape(toolkit.reshaped(node, x.shape, shape)))
        alias.is_view = True
        return alias

    def multiply(a, b, *, state):
        return state.tensor(a.read(state) * b.read(state))

    table = toolkit.SupportTable({"Mul": multiply, "Sum": lambda x: x}, opset=21)
    table.add("Reshape", view, host_inputs=[1])
    return table


def compiled(text, provider=None):
    provider = provider or Tabled(host_table())
    with session_on(provider, text) as session:
        assert set(session.placement.counts) == {"tabled"}
    (steps,) = provider.compiled
    return steps


def stored(steps):
    return b"".join(steps.serialize())


@pytest.mark.parametrize(
    "make", [lambda: Tabled(host_table()), lambda: TabledDevice(device_table())]
)
def test_shape_arithmetic_runs_within_the_partition_and_again_from_the_cache(make):
    for is_cached in (False, True):
        with session_on(provider := make(), FLATTENED) as session:
            for x in (noise(3, 4, 2), noise(1, 5, 2)):
                y, rows = session.run(None, {"x": x})
                np.testing.assert_array_equal(y, (x * 3).reshape(len(x), -1) * x.size)
                assert rows.tolist() == [len(x)]
        assert (len(provider.compiled), len(provider.loaded)) == (not is_cached, is_cached)


def test_only_what_crosses_is_copied_and_constants_only_once():
    steps = compiled(FLATTENED, device := TabledDevice(device_table()))
    assert device.log == ["upload"]
    assert (steps.host_inputs, steps.host_outputs) == ((), (1,))
    steps([device.tensor(noise(3, 4, 2))], sdk.RunContext())
    assert device.log == ["upload", "upload"]


def test_a_kernel_gets_a_host_input_from_wherever_it_is():
    table = device_table()
    table.add("Abs", lambda x: x, types=[sdk.DataType.INT64])
    text = """g (float[4] x, int64[2] s, int64[1] t) => (y) {
        u = Abs(s) r = Reshape(x, u) y = Reshape(r, t) }"""
    steps = compiled(text, device := TabledDevice(table))
    assert [step.name for step in steps.steps] == ["Abs", "download", "Reshape", "Reshape"]
    assert steps.host_inputs == (2,)
    feeds = [device.tensor(np.int64([2, 2])), device.tensor(noise(4)), np.int64([4])]
    assert steps(feeds, sdk.RunContext())[0].shape == (4,)


def test_a_value_is_freed_after_its_last_reader():
    alive, most = weakref.WeakValueDictionary(), []

    def negate(x):
        most.append(len(alive))
        alive[len(most)] = result = -x
        return result

    chain = " ".join(f"v{at + 1} = Neg(v{at})" for at in range(20))
    steps = compiled(f"g (float[4] v0) => (v20) {{ {chain} }}", Tabled(host_table(Neg=negate)))
    steps([noise(4)], sdk.RunContext())
    assert max(most) == 1


def test_outputs_share_memory_with_nothing_and_fresh_ones_are_not_copied():
    made = []

    def negate(x):
        made.append(-x)
        return made[-1]

    table = host_table(Neg=negate, Max=lambda x, k: k, Transpose=lambda x: x.T)
    text = """g (float[2,2] x) => (a, b, c, d, e, f) <int64[1] s = {4}, float[2,2] k = {1,2,3,4}> {
        a = Identity(x) b = Reshape(x, s) n = Neg(x) c = Reshape(n, s) d = Identity(n)
        e = Max(x, k) m = Neg(n) f = Transpose(m) }"""
    steps = compiled(text, Tabled(table))
    x = noise(3, 2, 2)[1]
    first, second = (steps([x], sdk.RunContext()) for _ in range(2))
    pairs = itertools.combinations([x, *first, *second], 2)
    assert not any(np.may_share_memory(*pair) for pair in pairs)
    assert all(output.flags.carray for output in first)
    assert np.may_share_memory(first[2], made[0])
    np.testing.assert_array_equal(first[5], x.T)


def test_device_outputs_are_never_views_or_inputs():
    text = """g (float[2,2] x) => (a, b, c) <int64[1] s = {4}> {
        a = Sum(x) r = Reshape(x, s) b = Sum(r) c = Mul(x, x) }"""
    steps = compiled(text, device := TabledDevice(device_table()))
    a, b, _ = steps([x := device.tensor(noise(2, 2))], sdk.RunContext())
    assert a is not x
    assert not hasattr(b, "is_view")
    assert a.data == b.data == x.data
    assert device.log.count("upload") == 2  # The default `copy` goes through the host.


def test_a_replacement_with_several_outputs_runs_before_their_readers():
    text = "g (float[2] x) => (y, b) { a = Neg(x) y = Mul(a, a) b = Identity(x) }"
    graph, table = graph_of(text), host_table()
    table.add("chip.Both", lambda x: (-x, x), outputs=2)
    first, middle, last = graph.nodes

    def steps_with(*outputs):
        both = sdk.Node("both", "Both", "chip", 1, first.inputs, outputs, {})
        claims = sdk.Claim(first, last, tag=both), sdk.Claim(middle)
        wiring = graph.inputs, graph.outputs, graph.nodes, graph.opsets
        return toolkit.StepList(sdk.Partition("p", *wiring, claims=claims), table)

    results = steps_with(first.output(), last.output())([np.float32([2, 3])], sdk.RunContext())
    assert np.array(results).tolist() == [[4, 9], [2, 3]]
    with pytest.raises(sdk.CompileError, match="no step computes 'a'"):
        steps_with(None, last.output())


def test_a_result_gets_the_promised_type():
    table = host_table(Neg=lambda x: -float(x))
    (y,) = compiled("g (float x) => (y) { y = Neg(x) }", Tabled(table))(
        [np.array(2, np.float32)], sdk.RunContext()
    )
    assert (type(y), y.dtype, y) == (np.ndarray, np.float32, -2)


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (np.multiply, errors.InvalidInput, r"Mul failed on inputs of shapes \[2\], \[3\]"),
        (lambda a, b: toolkit.broadcast_shape(a.shape, b.shape), errors.InvalidInput, "broadcast"),
        (lambda a, b: np.empty(2**48, np.uint8), errors.OutOfMemory, "out of memory"),
        (lambda a, b: a.colour, errors.ProviderError, "the kernel of Mul raised AttributeError"),
        (lambda a, b: None, errors.ProviderError, "gave NoneType as output 0"),
    ],
)
def test_an_error_names_its_node(kernel, error, message):
    text = "g (float[n] a, float[m] b) => (y) { [product] y = Mul(a, b) }"
    with (
        session_on(Tabled(host_table(Mul=kernel)), text) as session,
        pytest.raises(error, match=f"node 'product' on provider 'tabled': .*{message}"),
    ):
        session.run(None, {"a": noise(2), "b": noise(3)})


def test_a_run_stops_between_steps():
    flag = bytearray(1)

    def stop(x):
        flag[0] = 1
        return -x

    text = "g (float[2] x) => (y) { n = Neg(x) [next] y = Mul(n, n) }"
    with pytest.raises(sdk.Cancelled, match="'next'"):
        compiled(text, Tabled(host_table(Neg=stop)))(
            [noise(2)], sdk.RunContext(1, cancel_flag=flag)
        )


def test_each_step_has_a_span_that_names_its_nodes():
    def timed(x, *, context):
        context.record(sdk.Span("on the chip's clock", 5, 7))
        return -x

    table = toolkit.SupportTable({"Neg": timed, "Swish": np.tanh}, opset=24)
    text = "g (float[2] x) => (y) { [a] s = Sigmoid(x) [b] t = Mul(x, s) [c] y = Neg(t) }"
    steps = compiled(text, Tabled(table))
    for each in (steps, toolkit.StepList.load(stored(steps), table)):
        each([noise(2)], context := sdk.RunContext(1, PROFILED))
        fused, own = context.spans
        assert (fused.name, fused.nodes, fused.inputs) == ("Swish", ("a", "b"), [(1, (2,))])
        assert own[:4] == ("on the chip's clock", 5, 7, ("c",))


def test_loaded_nodes_are_the_same_and_weights_are_views():
    seen = []

    def record(*operands, node):
        seen.append((node, operands))
        return operands[0]

    table = toolkit.SupportTable(opset=21, types=list(sdk.DataType))
    table.add("test.Op", record, attributes=["f", "s", "ints", "t"])
    text = """g (float[n,2] x) => (float[n,2] y)
        <string[2] words = {"a", "é"}, bfloat16[1] h = {16256}, float[0] no = {}, bool yes = {1}> {
        y = test.Op<f = 0.1, s = "é", ints = [1, 2], t = int32[2] {5, 6}>
            (x, "", words, h, no, yes) }"""
    provider = Tabled(table)
    provider.epkit_infer = sdk.hookimpl(lambda node: [node.inputs[0].type])
    steps = compiled(text, provider)
    data = stored(steps)
    for each in (steps, toolkit.StepList.load(data, table)):
        each([noise(1, 2)], sdk.RunContext())
    (node, operands), (loaded, loaded_operands) = seen
    np.testing.assert_equal(dict(loaded.attributes), dict(node.attributes))
    assert loaded.attributes["ints"] == (1, 2)
    assert (loaded.name, loaded.op, loaded.version) == (node.name, node.op, node.version)
    assert repr(loaded.inputs + loaded.outputs) == repr(node.inputs + node.outputs)
    assert repr(loaded_operands) == repr(operands)
    assert np.shares_memory(loaded_operands[3], np.frombuffer(data, np.uint8))


def test_a_prepared_constant_is_made_once_and_stored_in_place_of_the_original():
    calls = []

    def pack(node, weights):
        calls.append(node.op)
        return weights[:1].astype(np.float16)

    table = toolkit.SupportTable(opset=21)
    table.add("Mul", np.multiply, prepare={1: pack})
    weights = ", ".join(["3"] * 1000)
    text = f"g (float[1000] x) => (y) <float[1000] w = {{{weights}}}> {{ y = Mul(x, w) }}"
    data = stored(compiled(text, Tabled(table)))
    (y,) = toolkit.StepList.load(data, table)([x := noise(1000)], sdk.RunContext())
    np.testing.assert_array_equal(y, 3 * x)
    assert calls == ["Mul"]
    assert len(data) < 1000
    with pytest.raises(sdk.CompileError, match="kernel of Mul does not fit"):
        toolkit.StepList.load(data, host_table())


def test_damaged_or_stale_bytes_are_a_compile_error():
    data, table = stored(compiled(FLATTENED)), host_table()
    index_end = 24 + struct.unpack_from("<Q", data, 16)[0]
    flipped = (data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in range(index_end))
    cut = (data[:length] for length in range(len(data)))
    nonsense = (
        data[:12] + struct.pack("<IQ", zlib.crc32(index), len(index)) + index
        for index in (b"[]", b"{}", b"\xff", b"[" * 100_000, b'{"arrays": [[1, [-1], null]]}')
    )
    for damaged in (*flipped, *cut, *nonsense, data + b"\0"):
        with pytest.raises(sdk.CompileError):
            toolkit.StepList.load(damaged, table)
    with pytest.raises(sdk.CompileError, match="no kernel for Reshape"):
        toolkit.StepList.load(data, toolkit.SupportTable({"Mul": np.multiply}, opset=21))


def test_loading_and_running_import_no_onnx():
    program = """if True:
        import sys, numpy as np, epkit_toolkit as toolkit
        from epkit import sdk
        def reshape(x, shape, *, node):
            return x.reshape(toolkit.reshaped(node, x.shape, shape))
        table = toolkit.SupportTable({"Mul": np.multiply, "Reshape": reshape}, opset=21)
        steps = toolkit.StepList.load(sys.stdin.buffer.read(), table)
        y, _ = steps([np.ones((3, 4, 2), np.float32)], sdk.RunContext())
        print(y.shape, "onnx" in sys.modules)"""
    data = stored(compiled(FLATTENED))
    printed = subprocess.check_output([sys.executable, "-c", program], input=data)
    assert printed.strip() == b"(3, 8) False"


@pytest.mark.parametrize("kind", [Tabled, TabledDevice])
def test_the_step_lists_of_all_shapes_share_their_weights(kind):
    """Of four plans, two are compiled and two are loaded from the cache."""
    seen = []

    def first(x, weight):
        seen.append(weight)
        return x

    table = toolkit.SupportTable(opset=21)
    table.add("Add", first, prepare={1: lambda node, weight: -weight})
    source = model("g (float[n,20000] x) => (float[n,20000] y) { y = Add(x, w) }", 21)
    source.graph.initializer.append(onnx.numpy_helper.from_array(noise(20000), "w"))
    provider = kind(table, static_shapes=True)
    for _ in range(2):
        with session_on(provider, source) as session:
            for rows in (1, 2):
                session.run(None, {"x": noise(rows, 20000)})
    assert (len(provider.compiled), len(provider.loaded)) == (2, 2)
    assert len({id(getattr(weight, "base", weight)) for weight in seen}) == 1
