"""Buckets: padding feeds along a named dimension, and trimming the results."""

import copy
import json
import pickle
import warnings

import numpy as np
import pytest

import epkit
from core.tests.cache.providers import Storing, affine
from core.tests.support import Accelerator, Flaky, Host, floats, model
from epkit import sdk

NEGATE = "g (float[N] x) => (float[N] y) { a = Neg(x) y = Identity(a) }"
JOIN = """g (float[B, P] past, float[B, S] new, float[B, {0}] mask)
    => (float[B, {0}] y, float[B, {0}] z) {{ y = Concat<axis = -1>(past, new) z = Mul(y, mask) }}"""
OPAQUE = {"test.Opaque": lambda x: np.tile(x, 2)}


def bucketed(fill=None, trim=None, **buckets):
    options = epkit.SessionOptions()
    for name, sizes in buckets.items():
        options.add_dimension_buckets(name, sizes, fill=fill, trim=trim)
    return options


def session_of(text, options, providers=("cpu",)):
    return epkit.InferenceSession(model(text), options, providers)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def assert_like_unpadded(text, options, all_feeds):
    plain, padded = session_of(text, None), session_of(text, options)
    for feeds in all_feeds:
        for result, expected in zip(padded.run(None, feeds), plain.run(None, feeds), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
            assert result.flags.carray


def test_partitions_are_timed_at_the_padded_size(register):
    chip = register("chip", Accelerator())
    session_of(NEGATE, bucketed(N=[4]), ["chip"]).time_partitions({"x": ramp(3)})
    assert {partition.inputs[0].shape for partition in chip.compiled} == {(4,)}


def test_each_bucket_is_compiled_once(register):
    npu = register("npu", Accelerator())
    session = session_of(NEGATE, bucketed(N=[8, 2, 20, 8]), ["npu"])
    with warnings.catch_warnings(action="error"):
        for size in range(21):
            assert session.run(None, {"x": ramp(size)})[0].tolist() == (-ramp(size)).tolist()
    assert [each.inputs[0].shape for each in npu.compiled] == [(2,), (8,), (20,)]
    assert session.get_inputs()[0].shape == ["N"]
    with pytest.raises(epkit.InvalidInput, match="'N' is 21, and its largest bucket is 20"):
        session.run(None, {"x": ramp(21)})


@pytest.mark.parametrize(("fill", "total"), [(None, 3), ({"x": 10}, 23), ({"x": "-0.5"}, 2)])
def test_the_fill_is_zero_unless_chosen(fill, total):
    summing = "g (float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"
    assert session_of(summing, bucketed(fill, N=[4])).run(None, {"x": floats(1, 2)}) == [total]


def test_every_axis_and_kind_of_tensor_is_padded_and_trimmed():
    text = """g (float[N, N] x, string[M, N] s, bool[M] b)
        => (float[?, ?] y, string[?, ?] t, bool[M] c)
        { y = Transpose(x) t = Transpose(s) c = Not(b) }"""
    feeds = [
        {"x": ramp(n, n), "s": ramp(m, n).astype(str).astype(object), "b": ramp(m) > 1}
        for n, m in [(3, 2), (4, 5), (1, 0)]
    ]
    assert_like_unpadded(text, bucketed(N=[4], M=[3, 5]), feeds)


@pytest.mark.parametrize("total", ["total", '"P + S"', '"P + 1"'])
@pytest.mark.parametrize("buckets", [{"P": [4]}, {"S": [3]}, {"P": [0, 4], "S": [3], "B": [4]}])
def test_a_sum_is_padded_and_trimmed_part_by_part(total, buckets):
    """The last name is wrong for more than one new token, but exporters write it."""
    feeds = [
        {"past": ramp(2, past), "new": -ramp(2, new), "mask": ramp(2, past + new)}
        for past, new in [(0, 2), (1, 1), (3, 2), (4, 3)]
    ]
    assert_like_unpadded(JOIN.format(total), bucketed(**buckets), feeds)


def test_a_length_that_only_numbers_reveal_is_trimmed():
    text = """g (float[N, 2, 3] x) => (float[?, ?] y) <int64[2] s = {-1, 2}, int64[2] t = {-1, 6}>
        { a = Reshape(x, s) y = Reshape(a, t) }"""
    assert_like_unpadded(text, bucketed(N=[4]), [{"x": ramp(3, 2, 3)}])


def test_outputs_that_do_not_depend_on_the_dimension_need_no_known_shape():
    text = """g (float[N, M] x, float[K] k) => (float[N, ?] y, int64[1, ?] i) <int64[2] r = {1, 2}>
        { y = Tile(x, r) i = NonZero(k) }"""
    assert_like_unpadded(text, bucketed(N=[4]), [{"x": ramp(3, 2), "k": floats(0, 1, 1)}])


@pytest.mark.parametrize(
    "graph",
    [
        "(int64[1, found] y) { y = NonZero(x) }",
        "(float[N] y) <int64[1] r = {2}> { y = Tile(x, r) }",
        "(float[6] y) <int64[1] r = {2}> { y = Tile(x, r) }",
        "(float[N] y) <int64[1] a = {1}, int64[1] b = {99999}> { y = Slice(x, a, b) }",
        "(seq(float) y) { y = SplitToSequence(x) }",
    ],
)
def test_an_unknown_or_wrongly_declared_length_is_refused_at_creation(graph):
    with pytest.raises(epkit.InvalidOption, match=r"cannot tell how .* of output 'y' follows"):
        session_of(f"g (float[N] x) => {graph}", bucketed(N=[4]))


def test_the_user_can_say_what_to_trim(register):
    register("host", Host(kernels={"test.Opaque": np.negative}))
    text = "g (float[N] x) => (float[?] y, int64[1, ?] i) { y = test.Opaque(x) i = NonZero(x) }"
    session = session_of(text, bucketed(trim={"y": [0], "i": []}, N=[4]), ["host", "cpu"])
    y, i = session.run(None, {"x": floats(0, 5)})
    assert (y.tolist(), i.tolist()) == ([0, -5], [[1]])


def test_a_declaration_that_proves_wrong_is_an_error_and_no_wrong_shape(register):
    register("host", Host(kernels=OPAQUE))
    text = "g (float[N] x) => (float[N] y) { y = test.Opaque(x) }"
    with pytest.raises(epkit.InvalidOption, match=r"'y' has the shape \[8\].*should be 4"):
        session_of(text, bucketed(N=[4]), ["host"]).run(None, {"x": ramp(3)})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (NEGATE, {"n": [4]}, r"no free dimension 'n'.*there are \['N'\]"),
        (NEGATE, {"N": [4], "fill": {"z": 1}}, "no input with the dimension 'N' named 'z'"),
        (NEGATE, {"N": [4], "fill": {"x": "many"}}, "'many' does not fit input 'x'"),
        (NEGATE, {"N": [4], "fill": {"x": 1e300}}, "does not fit"),
        (NEGATE.replace("float", "int8"), {"N": [4], "fill": {"x": 300}}, "does not fit"),
        (NEGATE.replace("float", "int8"), {"N": [4], "fill": {"x": 0.5}}, "does not fit"),
        (NEGATE, {"N": [4], "trim": {"z": []}}, "no output 'z'"),
        (NEGATE, {"N": [4], "trim": {"y": [1]}}, "no axis 1"),
        (JOIN.format("total"), {"total": [4]}, r"'total' is P \+ S"),
        (NEGATE.replace("{", "<float[1] x = {1}> {"), {"N": [4]}, "that has no default"),
        ("g (seq(float[N]) x) => (int64 y) { y = SequenceLength(x) }", {"N": [4]}, "only a tensor"),
    ],
)
def test_buckets_that_do_not_fit_the_model_are_refused(text, options, message):
    with pytest.raises(epkit.InvalidOption, match=message):
        session_of(text, bucketed(**options))


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": ""},
        {"name": []},
        *({"sizes": each} for each in ([], 8, "8", [1.5], [-1], [2**31], range(10**12))),
        *({"fill": each} for each in (0, {"x": [1]}, {"x": None})),
        *({"trim": each} for each in ([0], {"y": 0}, {"y": ["0"]})),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(epkit.InvalidOption):
        epkit.SessionOptions().add_dimension_buckets(**{"name": "N", "sizes": [1]} | arguments)


def test_feeds_must_agree_on_a_dimension_and_on_a_sum():
    add = session_of(
        "g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }", bucketed(N=[4])
    )
    with pytest.raises(epkit.InvalidInput, match="'b' has the size 1 for N, but N is 3 in 'a'"):
        add.run(None, {"a": ramp(3), "b": ramp(1)})
    join = session_of(JOIN.format("total"), bucketed(P=[4]))
    with pytest.raises(epkit.InvalidInput, match=r"'mask' has the size 9 for P \+ S"):
        join.run(None, {"past": ramp(1, 2), "new": ramp(1, 1), "mask": ramp(1, 9)})


def test_a_bucket_too_large_for_memory_is_an_error():
    cube = "g (float[N, N, N] x) => (float[N, N, N] y) { y = Neg(x) }"
    with pytest.raises(epkit.OutOfMemory):
        session_of(cube, bucketed(N=[2**30])).run(None, {"x": ramp(1, 1, 1)})


def test_inner_values_come_from_an_unpadded_run():
    a, y = session_of(NEGATE, bucketed(N=[4])).run(["a", "y"], {"x": ramp(2)})
    assert a.tolist() == y.tolist() == [-1, -2]


def test_an_overridden_initializer_and_a_choice_of_outputs():
    text = """g (float[1] k, float[N] x) => (float[N] y, float[1] z) <float[1] k = {1}>
        { y = Add(x, k) z = Neg(k) }"""
    session = session_of(text, bucketed(N=[4]))
    results = session.run(["z", "y", "y"], {"x": ramp(2), "k": floats(5)})
    assert [each.tolist() for each in results] == [[-5], [6, 7], [6, 7]]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("size", [3, 4])
def test_ort_values_and_buffers_in_place_have_the_real_shape(register, device, size):
    register("npu", Accelerator())
    session = session_of(NEGATE, bucketed(N=[4]), [device])
    state = epkit.OrtValue.ortvalue_from_numpy(ramp(size), device)
    (result,) = session.run_with_ort_values(None, {"x": state})
    assert result.numpy().tolist() == (-ramp(size)).tolist()
    assert result.device_name() == (device if size == 4 else "cpu")

    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    assert [(each.device_name(), each.shape()) for each in binding.get_outputs()] == [
        (device, [size])
    ]
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    assert state.numpy().tolist() == (-ramp(size)).tolist()


def test_failover_and_other_providers_see_the_same_padding(register):
    flaky, host = register("flaky", Flaky()), register("host", Host())
    host.compute = lambda partition, inputs: [np.full(len(inputs[0]), len(inputs[0]), np.float32)]
    session = session_of(NEGATE, bucketed(N=[4]), ["flaky", "host"])
    flaky.fault = sdk.DeviceError
    with pytest.warns(epkit.FallbackWarning):
        assert session.run(None, {"x": ramp(2)})[0].tolist() == [4, 4]
    session.set_providers(["host"])
    assert session.run(None, {"x": ramp(1)})[0].tolist() == [4]


def assert_has_buckets(session):
    assert session.run(None, {"x": ramp(3)})[0].tolist() == [3, 5, 7]
    with pytest.raises(epkit.InvalidInput, match="largest bucket is 4"):
        session.run(None, {"x": ramp(5)})


def test_copies_and_sessions_from_the_cache_keep_the_buckets(tmp_path):
    source, options = model(affine()).SerializeToString(), bucketed({"x": 1}, n=[4])
    session = epkit.InferenceSession(source, options, ["cpu"])
    options.add_dimension_buckets("n", [9])
    assert_has_buckets(pickle.loads(pickle.dumps(session)))
    assert_has_buckets(epkit.InferenceSession(source, copy.copy(session.get_session_options())))
    with session.profile(tmp_path / "trace.json"):
        assert_has_buckets(session)
    assert "buckets" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


@pytest.mark.filterwarnings("error")
def test_a_compiled_file_keeps_the_buckets_and_an_executable_for_each(register, tmp_path):
    chip, path = register("chip", Storing(["Add"], static_shapes=True)), tmp_path / "m.epkit"
    epkit.compile(model(affine()), path, providers=["chip", "cpu"], sess_options=bucketed(n=[2, 4]))
    assert chip.compiles == 2
    session = epkit.InferenceSession(path, epkit.SessionOptions(enable_compile_cache=False))
    assert_has_buckets(session)
    assert session.run(None, {"x": ramp(1)})[0].tolist() == [3]
    assert (chip.compiles, chip.loads) == (2, 2)
    assert epkit.InferenceSession(path, bucketed(n=[9])).run(None, {"x": ramp(5)})[0].shape == (5,)


def test_a_compiled_file_takes_buckets_later_and_says_what_they_leave_free(register, tmp_path):
    path = tmp_path / "m.epkit"
    epkit.compile(model(affine()), path, providers=["cpu"])
    with warnings.catch_warnings(action="error"):
        assert_has_buckets(epkit.InferenceSession(path, bucketed(n=[4])))
    register("chip", Storing(static_shapes=True))
    with pytest.warns(epkit.CompileWarning, match="only a run gives"):
        epkit.compile(
            model(affine(shape="m, n")), path, providers=["chip"], sess_options=bucketed(n=[4])
        )


def test_the_environment_gives_buckets_to_the_models_that_have_the_dimension(monkeypatch):
    monkeypatch.setenv("EPKIT_BUCKETS", "other=1;n=2,4:x=7")
    assert_has_buckets(session_of(affine(), None))
    assert session_of(NEGATE, None).run(None, {"x": ramp(9)})[0].shape == (9,)
    monkeypatch.setenv("EPKIT_BUCKETS", "n=many")
    with pytest.raises(epkit.InvalidOption, match="EPKIT_BUCKETS=n=many: expected NAME=SIZES"):
        session_of(affine(), None)


def test_a_thrashing_warning_leaves_out_dimensions_that_have_buckets(register):
    register("npu", Accelerator())
    options = bucketed(N=[2, 4])
    options.max_specializations = 1
    session = session_of(NEGATE, options, ["npu"])
    with pytest.warns(epkit.ThrashingWarning, match="Remedy: raise .*max_specializations to 2"):
        [session.run(None, {"x": ramp(size)}) for size in [1, 3] * 6]
