"""What a provider keeps inside onnxruntime: values, options, shapes, cache, failover, logs."""

import gc
import logging
import time
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import epkit
import epkit_onnxruntime
from benchmarks.plugin_hosts import open_inside
from core.tests.support import Accelerator, Flaky, Host, floats, model
from epkit import sdk
from libraries.onnxruntime.tests.plugin.hosting import (
    THEIR_CPU,
    assert_same_as_alone,
    inside,
    placed,
    ran,
    release,
    unoptimized,
    write_readme_provider,
)

X = {"x": floats(-1, 2, -3, 4)}
RELU = model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
RELU_NEG = model("g (float[n] x) => (float[n] y) { [r] a = Relu(x)  [n] y = Neg(a) }")


def test_the_two_lines_with_the_readmes_provider_in_a_file(onnxruntime, plug, tmp_path):
    plug(str(write_readme_provider(tmp_path)))
    try:
        if release() < (1, 32):
            session = inside(RELU_NEG, "rectifier")
        else:
            options = unoptimized()
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            providers = ["rectifier", THEIR_CPU]
            session = onnxruntime.InferenceSession(RELU_NEG.SerializeToString(), options, providers)
    finally:
        epkit.unregister_provider("rectifier")
    assert session.run(None, X)[0].tolist() == [0, -2, 0, -4]
    assert placed(session) == {"rectifier": ["Relu"], THEIR_CPU: ["Neg"]}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "double", "uint8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (700, 500)])
def test_values_cross_in_both_directions(plug, dtype, shape):
    """The result is a transposed view, which is not in C order."""
    plug(chip=Host(["Transpose"], kernels={"Transpose": lambda x: x.copy().T}))
    to = sdk.DataType[dtype.upper()].value
    proto = model(f"""g (float[] x) => (float[] y) {{
        a = Cast<to = {to}>(x)  b = Transpose(a)  y = Cast<to = 1>(b) }}""")
    session = inside(proto, "chip")
    x = np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)
    assert_same_as_alone(session, proto, {"x": x})
    assert placed(session)["chip"] == ["Transpose"]


def test_strings_cross_and_are_constants_and_attributes(plug):
    plug("cpu")
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 2]>
        g (string[n] x) => (string[m] y, int64[m] codes) <string[2] more = {"", "é"}> {
            y = Concat<axis = 0>(x, more)
            codes = ai.onnx.ml.LabelEncoder<keys_strings = ["", "é"], values_int64s = [7, 8]>(y)
        }""")
    session = inside(proto, "cpu")
    for texts in (["a", "日本語", ""], []):
        assert_same_as_alone(session, proto, {"x": np.array(texts, object)})
    assert placed(session) == {"cpu": ["Concat LabelEncoder"]}


def test_packed_values_cross_and_are_weights(plug):
    plug(chip=Host(["Transpose"], kernels={"Transpose": lambda x: x.T.copy()}))
    proto = model(
        """g (float[3,3] x) => (float[3,3] y, float[?,?] z) <float s = {1}> {
        q = QuantizeLinear<output_dtype = 22>(x, s)  t = Transpose(q)  y = DequantizeLinear(t, s)
        u = Transpose(w)  z = DequantizeLinear(u, s) }""",
        opset=21,
    )
    weight = np.random.default_rng(0).integers(-8, 8, (301, 201)).astype(sdk.DataType.INT4.numpy)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    feeds = {"x": np.arange(-4, 5, dtype=np.float32).reshape(3, 3)}
    session = inside(proto, "chip")
    assert_same_as_alone(session, proto, feeds)
    assert placed(session)["chip"] == ["Transpose"]
    plug("cpu")
    session = inside(proto, "cpu")
    assert_same_as_alone(session, proto, feeds)
    assert list(placed(session)) == ["cpu"]


@pytest.mark.parametrize("dtype", ["uint2", "int2", "float8e8m0"])
def test_the_types_that_onnxruntime_numbers_in_its_own_way(plug, dtype):
    """As a weight, and as a value that goes from one provider to another."""
    if dtype == "float8e8m0" and release() < (1, 32):
        pytest.skip("this onnxruntime may lack the type")
    dtype = sdk.DataType[dtype.upper()]
    plug("cpu", chip=Host(["Identity"]))
    proto = model(
        f"""g (float[4] x) => (float[4] y) {{ a = Cast<to = {dtype.value}>(x)  b = Identity(a)
            c = Cast<to = 1>(b)  v = Cast<to = 1>(w)  y = Add(c, v) }}""",
        opset=25,
    )
    numbers = floats(-2, -1, 0, 1) if dtype is sdk.DataType.INT2 else floats(1, 2, 2, 1)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(numbers.astype(dtype.numpy), "w"))
    session = inside(proto, "chip", "cpu")
    np.testing.assert_array_equal(session.run(None, {"x": numbers})[0], 2 * numbers)
    assert placed(session) == {"chip": ["Identity"], "cpu": ["Add Cast Cast", "Cast"]}


def test_every_kind_of_attribute_arrives(plug):
    plug("cpu")
    proto = model("""g (float[n] x) => (float[?] y) <int64[2] pads = {1, 1}> {
        a = LeakyRelu<alpha = 0.3>(x)  p = Pad<mode = "edge">(a, pads)  t = Transpose<perm = [0]>(p)
        s = Shape<start = 0>(t)  c = ConstantOfShape<value = float[1] {2.5}>(s)  y = Mul(t, c) }""")
    session = inside(proto, "cpu")
    assert_same_as_alone(session, proto, X)
    assert list(placed(session)) == ["cpu"]


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_outlive_onnxruntimes_and_the_file(plug, tmp_path, external):
    chip = Accelerator(["MatMul"])  # It compiles in the first run.
    plug(chip=chip)
    weight = np.random.default_rng(0).normal(size=(4, 50_000)).astype(np.float32)
    proto = model("g (float[n,4] x) => (float[n,50000] y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    session = inside(str(tmp_path / "m.onnx"), "chip")
    for file in tmp_path.glob("m.*"):
        file.write_bytes(b"")
    assert ran(chip) == []
    x = X["x"][None]
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ weight)


@dataclass
class Options:
    level: int = 1


class Tunable(Host):
    @sdk.hookimpl
    def epkit_open(self, options, settings):
        self.seen = options.level, settings.threads, settings.config.get("chip.note")


def test_options_reach_the_provider(plug):
    chip = Tunable(options=Options)
    plug(MyChip=chip)
    options = unoptimized()
    options.add_session_config_entry("chip.note", "hello")
    own = {"level": "3", "epkit.intra_op_num_threads": "2"}
    open_inside(RELU.SerializeToString(), {"MyChip": own}, options)
    assert chip.seen == (3, 2, "hello")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levle": "3"}, "unknown option 'levle'.*did you mean 'level'"),
        ({"level": "high"}, "must be an integer"),
        ({"epkit.retry_delays": "1"}, "did you mean 'epkit.retry_delay'"),
        ({"epkit.max_specializations": "0"}, "must be an integer of at least 1"),
        ({"emulate": "true"}, "cannot be used: it has no emulated device. Remedy: leave out"),
    ],
)
def test_a_bad_option_is_named(plug, options, message):
    plug(chip=Tunable(options=Options))
    with pytest.raises(Exception, match=message):
        inside(RELU, chip=options)


@pytest.mark.parametrize(("variable", "value"), [("PROVIDERS", "reference"), ("BUCKETS", "n=8")])
def test_variables_that_are_meant_for_whole_models_are_refused(plug, monkeypatch, variable, value):
    plug("cpu")
    monkeypatch.setenv(f"EPKIT_{variable}", value)
    with pytest.raises(Exception, match=f"EPKIT_{variable} would .* Remedy: unset it"):
        inside(RELU, "cpu")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("referense", "there is no provider 'referense'.*did you mean 'reference'"),
        ("TensorrtExecutionProvider", "cannot be used: it is not installed. Remedy: install"),
        ("absent.py", "there is no provider file"),
    ],
)
def test_an_unknown_provider_is_refused_with_the_remedy(onnxruntime, name, message):
    with pytest.raises(Exception, match=message):
        onnxruntime.register_execution_provider_library(name, epkit_onnxruntime.get_library_path())


def test_asking_for_an_epcontext_model_gives_the_remedy(plug):
    plug("cpu")
    options = unoptimized()
    options.add_session_config_entry("ep.context_enable", "1")
    with pytest.raises(Exception, match=r"writes no EPContext model\. Remedy"):
        open_inside(RELU.SerializeToString(), {"cpu": {}}, options)


def test_each_shape_is_compiled_once_and_values_stay_on_the_device(plug):
    chip = Accelerator(["Relu", "Neg"])
    plug(chip=chip)
    session = inside(RELU_NEG, "chip")
    for size in (4, 2, 4, 2):
        assert session.run(None, {"x": X["x"][:size]})[0].tolist() == [0, -2, 0, -4][:size]
    assert [partition.inputs[0].shape for partition in chip.compiled] == [(4,), (2,)]
    assert (chip.counts["upload"], chip.counts["download"]) == (4, 4)


class Cached(Host):
    @sdk.hookimpl
    def epkit_compile(self, partition):
        self.compiled.append(partition)
        return self.epkit_load(partition.nodes[0].inputs[1].constant.tobytes())

    @sdk.hookimpl
    def epkit_load(self, data):
        def run(inputs, context):
            return [inputs[0] + np.frombuffer(kept, np.float32)]

        kept = bytes(data)
        run.serialize = lambda: kept
        return run


def test_the_compile_cache_serves_later_sessions_with_the_same_weights(plug, tmp_path, monkeypatch):
    monkeypatch.setenv("EPKIT_CACHE_DIR", str(tmp_path))
    chip = Cached(["Add"])
    plug(chip=chip)
    compiles = []
    for fill in (1, 1, 2, 2):
        proto = model("g (float[1] x) => (float[9000] y) { y = Add(x, w) }")
        weight = np.full(9000, fill, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
        np.testing.assert_array_equal(inside(proto, "chip").run(None, {"x": floats(0)})[0], weight)
        compiles.append(len(chip.compiled))
    assert compiles == [1, 1, 2, 2]


def fail_to_compile(partition):
    raise sdk.CompileError("out of tiles")


def test_a_failed_compile_falls_back_inside_epkit(plug, read_log):
    chip = Host(["Relu"])
    chip.before_compile = fail_to_compile
    plug(chip=chip)
    with pytest.warns(epkit.FallbackWarning, match="out of tiles"):
        session = inside(RELU, "chip")
    assert session.run(None, X)[0].tolist() == [0, 2, 0, 4]
    log = read_log()
    assert "provider 'chip' could not compile what it claimed: out of tiles" in log
    assert "provider 'cpu' was not listed, but runs 1 node" in log

    options = unoptimized()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(Exception, match="could not compile what it claimed: out of tiles"):
        open_inside(RELU.SerializeToString(), {"chip": {}}, options)


def test_a_failed_device_is_logged_and_comes_back(plug, read_log):
    chip = Flaky(["Relu"])
    plug(chip=chip)
    session = inside(RELU, chip={"epkit.retry_delay": "0"})
    chip.fault = sdk.DeviceError
    with pytest.warns(epkit.FallbackWarning):
        assert session.run(None, X)[0].tolist() == [0, 2, 0, 4]
    log = read_log()
    assert "'chip' had a device failure, so epkit's 'cpu' serves: the injected fault" in log

    chip.fault, deadline = None, time.monotonic() + 30
    while "provider 'chip' works again" not in log and time.monotonic() < deadline:
        session.run(None, X)
        log += read_log()
    before = chip.counts["run"]
    assert session.run(None, X)[0].tolist() == [0, 2, 0, 4]
    assert chip.counts["run"] == before + 1
    assert session.get_providers()[0] == "chip"


def test_another_epkit_sessions_fallback_is_not_onnxruntimes(plug, read_log):
    plug(chip=Host(["Relu"]))
    session = inside(RELU, "chip")
    with pytest.warns(epkit.FallbackWarning):
        epkit.InferenceSession(RELU_NEG, providers=["chip"])
    assert session.run(None, X)[0].tolist() == [0, 2, 0, 4]
    assert read_log() == ""


def test_errors_in_a_run_name_their_cause(plug):
    chip = Flaky(["Add"])
    plug(chip=chip)
    session = inside(model("g (float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }"), "chip")
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*could not be broadcast"):
        session.run(None, {"a": floats(1, 2), "b": floats(1, 2, 3)})
    chip.fault = ZeroDivisionError
    with pytest.raises(Exception, match=r"'chip'.*ZeroDivisionError: the injected fault"):
        session.run(None, {"a": floats(1), "b": floats(1)})


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interruption_reaches_the_program(plug, kind):
    chip = Flaky(["Relu"])
    plug(chip=chip)
    session = inside(RELU, "chip")
    chip.fault = kind

    def serve():
        for _ in range(2):
            try:  # noqa: SIM105 - the interruption may arrive in the handler
                session.run(None, X)
            except Exception:
                pass

    with pytest.raises(kind, match="the injected fault"):
        serve()
    assert chip.counts["fault"] == 1


def test_refusals_are_logged_and_taking_nothing_is_a_warning(plug, read_log):
    plug(chip=Host(["Relu"]), idle=Host([]))
    inside(RELU_NEG, "chip", severity=1)
    log = read_log()
    assert "provider 'chip' takes 1 of 2 nodes" in log
    assert "provider 'chip' leaves 'n' (Neg: no kernel)" in log

    session = inside(RELU, "idle")
    for _ in range(2):
        session.run(None, X)
    warning = "provider 'idle' took none of the model's nodes (Relu: no kernel"
    assert read_log().count(warning) == 1


def test_the_providers_log_follows_onnxruntimes_level(onnxruntime, plug, read_log):
    chip = Host(["Relu"])
    chip.before_run = lambda _: sdk.get_logger("chip").info("100%s warm", "%")
    plug(chip=chip)
    inside(RELU, "chip").run(None, X)
    assert "warm" not in read_log()
    onnxruntime.set_default_logger_severity(1)
    try:
        inside(RELU, "chip").run(None, X)
    finally:
        onnxruntime.set_default_logger_severity(2)
    assert "chip: 100% warm" in read_log()
    inside(RELU, "chip")
    assert not sdk.get_logger("chip").isEnabledFor(logging.INFO)


def test_a_session_gives_back_all_that_it_opened(plug):
    chip = Host(["Relu"])
    plug(chip=chip)
    inside(RELU_NEG, "chip").run(None, X)
    gc.collect()
    assert chip.counts["open"] == chip.counts["close state"] > 0
    assert chip.counts["close executable"] == len(chip.compiled) == 1
