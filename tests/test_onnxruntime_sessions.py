"""What programs written for onnxruntime do with sessions, beyond running them."""

import copy
import os
import pickle
import signal
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import epkit
from core.tests.support import floats, model
from epkit._api import edits
from epkit._runtime import feeds
from epkit.sdk import Claim, Description, Device, Unavailable, hookimpl
from epkit_onnxruntime import _edits
from tests.systems import not_on_windows
from tests.test_onnxruntime_options import save_weighty, weighty

NEGATE = model("g (float[n] x) => (float[n] y) { [minus] y = Neg (x) }").SerializeToString()
ZEROS = {"x": floats(0, 0)}
tensor = epkit.OrtValue.ortvalue_from_numpy


@pytest.fixture(autouse=True)
def _empty_folder_and_no_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(edits, "_seed", None)


def answer(*arguments, **keywords):
    with epkit.InferenceSession(*arguments, **keywords) as session:
        return session.run(None, ZEROS)[0].tolist()


def test_the_private_attributes_that_libraries_read():
    session = epkit.InferenceSession(NEGATE, epkit.SessionOptions(intra_op_num_threads=1), ["cpu"])
    assert (session._model_path, session._model_bytes) == (None, NEGATE)
    assert session._providers == ["CPUExecutionProvider"]
    assert session._provider_options == {"CPUExecutionProvider": {}}
    assert session._sess_options.intra_op_num_threads == 1
    assert [each.name for each in session._inputs_meta + session._sess.outputs_meta] == ["x", "y"]
    assert session._model_meta.graph_name == "g"
    assert session._sess.run(["y"], {"x": floats(1)}, None)[0].tolist() == [-1]
    session.disable_fallback()
    assert not session._enable_fallback
    session.set_providers(["reference"])
    assert session._providers[0] == "ReferenceExecutionProvider"


def test_a_subclass_may_take_any_name_that_onnxruntime_leaves_free():
    public = ("stats", "placement", "last_run", "profile", "start_profiling", "close")
    private = ("_model", "_lock", "_options", "_context", "_engine", "_run", "_providers")

    class Own(epkit.InferenceSession):
        def __init__(self):
            self.stats = "early"
            super().__init__(NEGATE)
            assert self.stats == "early"
            for name in (*public, *private):
                setattr(self, name, name)

    with Own() as session:
        binding = epkit.IOBinding(session)
        binding.bind_cpu_input("x", floats(1))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == [-1]
        session.set_providers(["reference"])
        assert session.run(None, {"x": [2.0]})[0].tolist() == [-2]
        assert "'reference': 1" in repr(session)
        assert all(getattr(session, name) == name for name in (*public, *private))
        del session.stats
        assert session.stats["reference"].runs == 1
    with pytest.raises(epkit.SessionClosed):
        session.run(None, ZEROS)


class Picklable(epkit.InferenceSession):
    def __init__(self, label):
        super().__init__(NEGATE)
        self.label = label

    def __getstate__(self):
        return {"label": self.label}

    def __setstate__(self, state):
        self.__init__(state["label"])


def test_a_subclass_is_pickled_in_its_own_way():
    for clone in (pickle.loads(pickle.dumps(Picklable("mine"))), copy.deepcopy(Picklable("mine"))):
        assert clone.label == "mine"
        assert clone.run(None, {"x": floats(1)})[0].tolist() == [-1]


class TwoChips:
    """Has two devices, and negates."""

    @dataclass
    class Options:
        device_id: int = 0

    @hookimpl
    def epkit_describe(self):
        return Description(api_version=1, options=self.Options)

    @hookimpl
    def epkit_devices(self, options):
        if options.device_id > 1:
            return Unavailable("there are two", "choose one of them")
        return [Device(f"chip {options.device_id}", kind="npu", index=options.device_id)]

    @hookimpl
    def epkit_capability(self, nodes):
        return [Claim(node) for node in nodes if node.op == "Neg"]

    @hookimpl
    def epkit_compile(self):
        return lambda inputs, context: [-inputs[0]]


@pytest.fixture
def chips():
    epkit.register_provider("chips", TwoChips())
    yield [each for each in epkit.get_ep_devices() if each.ep_name == "ChipsExecutionProvider"]
    epkit.unregister_provider("chips")


def test_a_provider_is_chosen_by_its_device_and_the_assignment_is_reported(chips):
    assert [each.device.device_id for each in chips] == [0, 1]
    assert chips[0].device.type == epkit.OrtHardwareDeviceType.NPU
    options = epkit.SessionOptions()
    assert not options.has_providers()
    options.add_provider_for_devices(chips[1:], {})
    options.add_provider("CPUExecutionProvider", {"device_id": "0"})
    assert options.has_providers()
    mixed = model("""g (float[2] x) => (float[2] y) {
        [minus] z = Neg (x)
        [gelu] y = com.microsoft.Gelu (z)
    }""")
    mixed.opset_import.add(domain="com.microsoft", version=1)
    session = epkit.InferenceSession(mixed, options, strict=True)
    assert session.get_provider_options()["ChipsExecutionProvider"] == {"device_id": "1"}
    assert [
        (subgraph.ep_name, node.name, node.domain, node.op_type)
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    ] == [
        ("ChipsExecutionProvider", "minus", "", "Neg"),
        ("CPUExecutionProvider", "gelu", "com.microsoft", "Gelu"),
    ]
    with pytest.warns(UserWarning, match="replaces those of"):
        assert epkit.InferenceSession(NEGATE, options, ["cpu"]).placement.counts == {"cpu": 1}


def test_devices_must_be_of_one_provider(chips):
    for devices in ([], epkit.get_ep_devices(), chips[0], ["chips"]):
        with pytest.raises(epkit.InvalidOption, match="one provider's devices"):
            epkit.SessionOptions().add_provider_for_devices(devices, {})


def replacing(**arrays):
    options = epkit.SessionOptions()
    for name, array in arrays.items():
        options.add_initializer(name, tensor(array))
    return options


@pytest.mark.parametrize("files", [0, 1])
def test_added_initializers_replace_weights_also_with_a_warm_cache(files):
    source = save_weighty(files)
    for _ in range(2):
        assert answer(source) == [111, 222]
        assert answer(source, replacing(a=floats(3, 4))) == [113, 224]
        assert answer(source, replacing(a=floats(5, 6), b=floats(0, 0))) == [105, 206]


def test_an_added_initializer_reaches_pickles_copies_and_compiled_files():
    source, options = save_weighty(1), replacing(a=floats(3, 4))
    clone = pickle.loads(pickle.dumps(epkit.InferenceSession(source, options)))
    assert clone.run(None, ZEROS)[0].tolist() == [113, 224]
    epkit.compile(source, "own.epkit")
    epkit.compile(source, "replaced.epkit", sess_options=options)
    with warnings.catch_warnings(action="error"):
        assert answer("replaced.epkit") == answer("replaced.epkit", options) == [113, 224]
    with pytest.warns(epkit.CompileWarning, match="weights"):
        assert answer("own.epkit", options) == [113, 224]
    options.optimized_model_filepath = "copy.onnx"
    assert answer(source, options) == answer("copy.onnx") == [113, 224]
    options.optimized_model_filepath = source
    with pytest.raises(epkit.InvalidOption, match="own weights would be lost"):
        answer(source, options)


def test_an_initializer_of_another_model_is_logged(caplog):
    assert answer(weighty(), replacing(other=floats(3, 4))) == [111, 222]
    assert "no initializer of the names ['other']" in caplog.text


@pytest.mark.parametrize("array", [floats(1, 2, 3), np.int32([1, 2])])
def test_an_initializer_keeps_its_type_and_shape(array):
    with pytest.raises(epkit.InvalidOption, match=r"'a' is float\[2\], and cannot be replaced by"):
        answer(weighty(), replacing(a=array))


def test_bad_initializers_are_refused_when_they_are_added():
    options = replacing(a=floats(1))
    with pytest.raises(epkit.InvalidOption, match="added already"):
        options.add_initializer("a", tensor(floats(1)))
    with pytest.raises(epkit.InvalidOption, match="a name and an OrtValue"):
        options.add_initializer("b", None)
    with pytest.raises(epkit.InvalidOption, match="2 names for 0"):
        options.add_external_initializers(["b", "c"], [])
    with pytest.raises(epkit.InvalidOption, match="a name, a buffer and a length"):
        options.add_external_initializers_from_files_in_memory(["weights"], [None], [1])


@pytest.mark.parametrize("fits_in_the_model", [True, False])
def test_external_initializers_need_no_file(fits_in_the_model, monkeypatch):
    if not fits_in_the_model:
        monkeypatch.setattr(_edits, "_INLINE_BYTES", 0)
        monkeypatch.setattr(_edits, "_SMALL_BYTES", 0)
    contents = Path(save_weighty(1)).read_bytes()
    for number in (1, 2, 1):
        options = epkit.SessionOptions(optimized_model_filepath="copy.onnx")
        options.add_external_initializers(["a", "b", "w"], [tensor(floats(number, 0))] * 3)
        assert answer(contents, options) == answer("copy.onnx") == [3 * number, 0]
    assert os.path.exists("copy.onnx.data") != fits_in_the_model
    options.add_external_initializers(["absent"], [tensor(floats(1))])
    with pytest.raises(epkit.InvalidOption, match="no initializer 'absent'"):
        answer(contents, options)


def test_external_data_may_be_in_memory_or_in_another_folder():
    contents = Path(save_weighty(1)).read_bytes()
    options = epkit.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", "source"
    )
    assert answer(contents, options) == [111, 222]
    for factor in (1, 2):
        data, options = np.fromfile("source/weights", "f4") * factor, epkit.SessionOptions()
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [data.nbytes])
        assert answer(contents, options) == [111 * factor, 222 * factor]


def noisy(node):
    """Gives the results of the node itself, in a branch, and in two calls of a function."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "own": 1]>
    g (float[1, 64] x, float r, bool yes) => (a, b, c, d) {{
        a = {node}
        b = If (yes) <then_branch = t () => (z) {{ z = {node} }},
                      else_branch = e () => (z) {{ z = {node} }}>
        c = own.Noise (x, r, yes)
        d = own.Noise (x, r, yes)
    }}
    <domain: "own", opset_import: ["": 21]> Noise (x, r, yes) => (y) {{ y = {node} }}
    """).SerializeToString()


def draws(source):
    """Every output of two runs."""
    inputs = {"x": np.full((1, 64), 0.5, "f4"), "r": np.float32(0.5), "yes": np.True_}
    with epkit.InferenceSession(source) as session:
        return [each.tobytes() for _ in range(2) for each in session.run(None, inputs)]


@pytest.mark.parametrize(
    "node",
    [
        *("RandomUniform <shape = [64]> ()", "RandomNormal <shape = [64]> ()"),
        *("RandomUniformLike (x)", "RandomNormalLike (x)", "Bernoulli (x)"),
        *("Multinomial <sample_size = 64> (x)", "Dropout (x, r, yes)"),
    ],
)
def test_a_seed_repeats_the_draws_of_later_sessions_and_keeps_them_independent(node):
    source = noisy(node)
    assert len({*draws(source), *draws(source)}) == 16
    epkit.set_seed(1)
    first = draws(source)
    assert draws(source) == first
    epkit.set_seed(-1)
    assert len({*first, *draws(source)}) == 16


def test_a_seed_spares_seeded_nodes_and_is_not_stored():
    own_seed, source = noisy("RandomUniformLike <seed = 5.0> (x)"), noisy("RandomUniformLike (x)")
    before = draws(own_seed)
    epkit.set_seed(1)
    assert draws(own_seed) == before
    epkit.compile(source, "noisy.epkit")
    with pytest.warns(epkit.CompileWarning, match="seeds"):
        assert draws("noisy.epkit") == draws(source)
    edits._seed = None
    assert draws("noisy.epkit") != draws("noisy.epkit")
    with pytest.raises(epkit.InvalidOption, match="an integer"):
        epkit.set_seed(0.5)


def flushing(text, value="1"):
    options = epkit.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", value)
    return epkit.InferenceSession(model(text), options, ["cpu"])


def test_denormals_are_zero_on_every_thread_and_only_in_that_session():
    product = "g (float[n] x, float[1] k) => (float[n] y) { y = Mul (x, k) }"
    flushed, exact = flushing(product), flushing(product, "0")
    for x, k in [(1e-40, 1e10), (1e-20, 1e-20)] * 2:  # A denormal operand, and a denormal result.
        inputs = {"x": np.full(1 << 20, x, "f4"), "k": floats(k)}
        assert not flushed.run(None, inputs)[0].view("u4").any()
        assert exact.run(None, inputs)[0].view("u4").all()
        assert np.float32(x) * np.float32(k) > 0


@not_on_windows("Windows has no timer signals")
def test_a_signal_handler_and_the_caller_of_a_failed_run_keep_their_denormals():
    endless = flushing("""g (float[1] x, int64 n, bool go) => (float[1] y) {
        y = Loop (n, go, x) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
            d = Identity (c)
            t = Neg (s)
        }>
    }""")
    small = np.float32(1e-20)

    def interrupt(*_):
        raise TimeoutError(bool(small * small))

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(TimeoutError, match="True"):
            endless.run(None, {"x": floats(1), "n": np.array(2**62), "go": np.array(True)})
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert small * small > 0


def test_a_read_only_feed_takes_the_short_ways(monkeypatch):
    session, x = epkit.InferenceSession(NEGATE), np.frombuffer(floats(1, 2).tobytes(), "f4")
    session.run(None, {"x": x})
    monkeypatch.delattr(feeds, "_accept")
    assert session.run_with_ort_values(None, {"x": tensor(x)})[0].numpy().tolist() == [-1, -2]
    monkeypatch.delattr(feeds.InputCheck, "accept")
    assert session.run(None, {"x": x})[0].tolist() == [-1, -2]


def test_an_array_of_bits_is_given_its_onnx_type():
    with_type = epkit.OrtValue.ortvalue_from_numpy_with_onnx_type
    bits = np.array([1.5], ml_dtypes.bfloat16).view("u2")
    assert with_type(bits, onnx.TensorProto.BFLOAT16).numpy().astype("f4").tolist() == [1.5]
    with pytest.raises(epkit.InvalidInput, match="cannot be taken for"):
        with_type(np.uint8([1]), onnx.TensorProto.INT4)
