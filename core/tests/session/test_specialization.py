"""Providers that need static shapes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import epkit
from core.tests.support import Accelerator, Host, floats, model
from epkit import sdk

CHAIN = model("g (float[N] x) => (float[N] y) { [neg] a = Neg(x) [abs] y = Abs(a) }")


def run(session, size):
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
    return session.last_run


def compiled_shapes(provider):
    return [partition.inputs[0].shape for partition in provider.compiled]


def test_each_shape_is_compiled_once_and_the_least_recently_used_is_closed(register):
    npu = register("npu", Accelerator())
    session = epkit.InferenceSession(CHAIN, epkit.SessionOptions(max_specializations=2), ["npu"])
    assert session.placement.partitions[0].per_shape
    for size in (1, 2, 1, 0, 1, 2):
        assert run(session, size).providers == ("npu",)
    assert compiled_shapes(npu) == [(1,), (2,), (0,), (2,)]
    assert npu.counts["close executable"] == 2
    session.close()
    assert npu.log[-3:] == ["close executable", "close executable", "close state"]
    assert not npu.tensors


def test_known_shapes_are_compiled_at_once(register):
    npu = register("npu", Accelerator())
    options = epkit.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    session = epkit.InferenceSession(CHAIN, options, ["npu"])
    assert compiled_shapes(npu) == [(3,)]
    assert not session.placement.partitions[0].per_shape
    assert session.get_inputs()[0].shape == [3]
    with pytest.raises(epkit.InvalidInput, match=r"expected shape \[3\]"):
        run(session, 4)


def refusing_large(op):
    provider = Accelerator()
    provider.asked = 0

    def judge(graph, node):
        provider.asked += 1
        too_large = node.op in op and node.inputs[0].shape == (9,)
        return sdk.Refusal(node, "too large") if too_large else sdk.Claim(node)

    provider.judge = judge
    return provider


def test_a_refusal_affects_its_shape_alone_is_remembered_and_shows(register):
    npu = register("npu", refusing_large({"Abs"}))
    register("host", Host())
    session = epkit.InferenceSession(CHAIN, providers=["npu", "host"], strict=True)
    assert run(session, 9).providers == ("npu", "host")
    assert run(session, 2).providers == ("npu",)
    assert session.last_run.refusals == ()
    asked = npu.asked
    assert run(session, 9).refusals == (epkit.RefusalGroup("npu", "too large", ("abs",)),)
    assert npu.asked == asked
    assert session.placement.counts == {"npu": 2}


def test_a_shape_that_leaves_the_provider_idle_warns_once_or_raises(register):
    register("npu", refusing_large({"Neg", "Abs"}))
    session = epkit.InferenceSession(CHAIN, providers=["npu", "cpu"])
    with pytest.warns(epkit.FallbackWarning, match="too large") as caught:
        run(session, 9)
    assert [each.filename for each in caught] == [__file__]
    assert run(session, 9).providers == ("cpu",)
    assert [each.kind for each in session.last_run.fallbacks] == ["idle"]

    strict = epkit.InferenceSession(CHAIN, providers=["npu", "cpu"], strict=True)
    with pytest.raises(epkit.FallbackError, match="too large"):
        run(strict, 9)
    assert run(strict, 2).providers == ("npu",)


def test_a_failed_compile_affects_its_shape_alone(register):
    def fail(partition):
        if partition.inputs[0].shape == (9,):
            raise sdk.CompileError("out of tiles")

    register("npu", Accelerator()).before_compile = fail
    session = epkit.InferenceSession(CHAIN, providers=["npu", "cpu"])
    with pytest.warns(epkit.FallbackWarning, match="out of tiles"):
        assert run(session, 9).providers == ("cpu",)
    assert run(session, 2).providers == ("npu",)


def test_compile_time_values_are_part_of_the_key(register):
    npu = register("npu", Accelerator())
    reshape = model(
        "g (float[6] x, int64[2] s) => (float[A, B] y) { a = Reshape(x, s) y = Neg(a) }"
    )
    session = epkit.InferenceSession(reshape, providers=["npu"], strict=True)
    shape = np.zeros(2, np.int64)
    for sizes in [(2, 3), (3, 2), (2, 3)]:
        shape[:] = sizes
        assert session.run(None, {"x": floats(*range(6)), "s": shape})[0].shape == sizes
    assert len(npu.compiled) == 2
    with pytest.raises(epkit.InvalidInput):
        session.run(None, {"x": floats(*range(6)), "s": [4, 4]})


def test_shape_arithmetic_folds_away_and_leaves_one_partition(register):
    npu = register("npu", Accelerator({"Shape", "Reshape", "Neg"}))
    like = model("""g (float[N] x, float[A, B] like) => (float[A, B] y) {
        s = Shape(like) a = Reshape(x, s) y = Neg(a)
    }""")
    session = epkit.InferenceSession(like, providers=["npu"], strict=True)
    feeds = {"x": floats(1, 2), "like": np.zeros((2, 1), np.float32)}
    assert session.run(None, feeds)[0].tolist() == [[-1], [-2]]
    assert [[node.op for node in each.nodes] for each in npu.compiled] == [["Reshape", "Neg"]]


def test_a_partition_is_cut_where_a_shape_depends_on_what_it_computes(register):
    npu = register("npu", Accelerator())
    dependent = model("""g (float[N] x, int64[2] s) => (float[A, B] y, int64[1, M] z) {
        t = Neg(s) a = Reshape(x, t) y = Neg(a)
        i = NonZero(x) z = Neg(i)
    }""")
    session = epkit.InferenceSession(dependent, providers=["npu"], strict=True)
    for x, s, indices in [((0, 5), (-2, -1), [-1]), ((4, 5), (-1, -2), [0, -1])]:
        y, z = session.run(None, {"x": floats(*x), "s": list(s)})
        np.testing.assert_array_equal(y, -floats(*x).reshape(np.negative(s)), strict=True)
        assert z.tolist() == [indices]
    assert len(npu.compiled) == 3


def test_endlessly_dependent_shapes_meet_a_limit(register):
    register("npu", Accelerator({"test.Opaque"}, kernels={"test.Opaque": np.negative}))
    register("host", Host(kernels={"test.Opaque": np.negative}))
    body = " ".join(f"v{index + 1} = test.Opaque(v{index})" for index in range(20))
    chain = model(f"g (float[N] v0) => (float[N] v20) {{ {body} }}")
    session = epkit.InferenceSession(chain, providers=["npu", "host"])
    with pytest.warns(epkit.FallbackWarning, match="over 16 times"):
        assert session.run(None, {"v0": floats(3)})[0].tolist() == [3]


def test_shapes_that_do_not_fit_together_are_bad_input(register):
    def check(partition):
        if {value.shape for value in partition.inputs} == {(2,), (3,)}:
            raise sdk.InvalidModel("cannot broadcast", node="add")

    register("npu", Accelerator()).before_compile = check
    add = model("g (float[N] a, float[M] b) => (float[K] y) { [add] y = Add(a, b) }")
    session = epkit.InferenceSession(add, providers=["npu", "cpu"])
    with pytest.raises(epkit.InvalidInput, match=r"node 'add'.*for input shapes"):
        session.run(None, {"a": floats(1, 2), "b": floats(1, 2, 3)})
    assert session.run(None, {"a": floats(1, 2), "b": floats(1)})[0].tolist() == [2, 3]


@pytest.mark.filterwarnings("ignore::epkit.errors.ThrashingWarning")
def test_threads_never_run_an_evicted_executable(register):
    npu = register("npu", Accelerator())
    session = epkit.InferenceSession(CHAIN, epkit.SessionOptions(max_specializations=1), ["npu"])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: run(session, index % 5), range(200)))
    session.close()
    assert npu.counts["close executable"] == len(npu.compiled)


@pytest.mark.parametrize("provider", ["npu", "cpu", "reference"])
@pytest.mark.parametrize("external", [False, True])
def test_overwriting_the_model_file_changes_no_result(register, tmp_path, provider, external):
    register("npu", Accelerator())
    weights = np.arange(100_000, dtype=np.float32)
    proto = model("g (float[N, 1] x) => (float[N, 100000] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=external)
    session = epkit.InferenceSession(tmp_path / "model.onnx", providers=[provider], strict=True)
    for file in tmp_path.iterdir():
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    for rows in (1, 2):
        x = np.ones((rows, 1), np.float32)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x + weights)
