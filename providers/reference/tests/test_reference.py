"""The reference provider gives right answers or declines, and keeps the executable's contract."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import epkit


def open_session(text, opset=18):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    return epkit.InferenceSession(model, providers=["reference"], strict=True)


def test_it_is_usable_but_not_listed():
    session = open_session("g (float[2] x) => (float[2] y) { t = Neg (x)\n y = Mul (t, x) }")
    assert session.run(None, {"x": np.float32([2, 3])})[0].tolist() == [-4, -9]
    assert session.placement.counts == {"reference": 2}
    assert "ReferenceExecutionProvider" not in epkit.get_available_providers()


def test_importing_it_does_not_import_onnx():
    code = "import sys, epkit_reference; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_outputs_are_contiguous_and_share_nothing():
    session = open_session("""g (float[2,3] x) => (float[2,3] a, float[2,3] b, float[3,2] t) {
        a = Dropout (x)
        b = Identity (a)
        t = Transpose (x)
    }""")
    x = np.ones((2, 3), np.float32)
    arrays = [x, *session.run(None, {"x": x})]
    assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_results_have_the_promised_types():
    session = open_session(
        """g (float16[2] x, string[1] s) => (float16[2] y, string[1] t)
        <float r = {0.5}, bool on = {1}> {
            y = Dropout (x, r, on)
            t = StringConcat (s, s)
        }""",
        20,
    )
    y, t = session.run(None, {"x": np.float16([1, 2]), "s": np.array(["ab"], object)})
    assert (y.dtype, t.dtype, t.tolist()) == (np.float16, object, ["abab"])


@pytest.mark.parametrize(
    ("opset", "parameters", "expected"),
    [
        (10, "float s = {0.5}, uint8 z = {128}", [[-64, 63.5], [1, 0]]),
        (13, "float[2] s = {0.5, 2}, uint8[2] z = {128, 1}", [[-64, 508], [1, 254]]),
    ],
)
def test_the_first_versions_of_dequantize(opset, parameters, expected):
    session = open_session(
        f"g (uint8[2,2] x) => (float[2,2] y) <{parameters}> {{ y = DequantizeLinear (x, s, z) }}",
        opset,
    )
    assert session.run(None, {"x": np.uint8([[0, 255], [130, 128]])})[0].tolist() == expected


@pytest.mark.filterwarnings("error")
def test_infinities_are_results_not_warnings():
    session = open_session("g (float[1] x) => (float[1] y) { y = Log (x) }")
    assert session.run(None, {"x": np.float32([0])})[0].tolist() == [-np.inf]


def test_failures_name_the_node_and_leave_the_session_usable():
    session = open_session("g (float[2] x, int64 i) => (float y) { y = Gather (x, i) }")
    x = np.float32([4, 5])
    with pytest.raises(epkit.InvalidInput, match=r"'Gather_0' on provider 'reference'.*index 7"):
        session.run(None, {"x": x, "i": np.array(7)})
    assert session.run(None, {"x": x, "i": np.array(1)}) == [5]


def test_old_batch_normalization_does_not_train():
    text = """g (float[2,1] x) => (float[2,1] y) <float[1] one = {1}, float[1] zero = {0}> {
        y = BatchNormalization <epsilon = 0.0> (x, one, zero, zero, one)
    }"""
    assert open_session(text, 9).run(None, {"x": np.float32([[3], [9]])})[0].tolist() == [[3], [9]]


def test_an_old_version_keeps_its_own_defaults():
    text = "g (float[1,3,1] x) => (float[1,3,2] y) { y = DFT (x) }"
    [y] = open_session(text, 17).run(None, {"x": np.ones((1, 3, 1), np.float32)})
    np.testing.assert_allclose(y[0], [[3, 0], [0, 0], [0, 0]], atol=1e-6)


def test_optionals_and_insertion_at_the_end():
    session = open_session("""g (float a, float b, int64 at) => (seq(float) s, bool empty) {
        o = Optional (a)
        e = OptionalGetElement (o)
        t = SequenceConstruct (e)
        s = SequenceInsert (t, b, at)
        none = Optional <type = float> ()
        empty = OptionalHasElement (none)
    }""")
    feeds = {"a": np.array(1, "f"), "b": np.array(2, "f"), "at": np.array(1)}
    assert session.run(None, feeds) == [[1, 2], False]


def test_core_drives_the_bodies():
    session = open_session("""g (int64 n, float x) => (float y) {
        y = Loop (n, "", x) <body = b (int64 i, bool c, float v) => (bool c, float u) {
            u = Add (v, x)
        }>
    }""")
    assert session.run(None, {"n": np.array(3), "x": np.array(2, "f")}) == [8]


@pytest.mark.parametrize(
    ("opset", "node", "reason"),
    [
        (19, "AveragePool <kernel_shape = [4], strides = [4], ceil_mode = 1> (x)", "shifts"),
        (
            19,
            "AveragePool <kernel_shape = [7], strides = [3], pads = [3, 3], ceil_mode = 1,"
            " count_include_pad = 1> (x)",
            "counts the overhang",
        ),
        (19, "MaxPool <kernel_shape = [2], pads = [0, 1]> (x)", "unequal pads"),
        (19, 'MaxPool <kernel_shape = [2], strides = [2], auto_pad = "SAME_LOWER"> (x)', "LOWER"),
        (11, "Softmax (x)", "does not flatten"),
        (11, "Unsqueeze <axes = [1, 0]> (x)", "whatever their order"),
        (14, "LSTM <hidden_size = 1, clip = 1.0> (x, x, x)", "ignores clip"),
        (14, 'GRU <hidden_size = 1, activations = ["Relu", "Relu"]> (x, x, x)', "activations"),
        (18, "com.microsoft.FastGelu (x)", "does not define"),
    ],
)
def test_it_declines_what_it_lacks_or_gets_wrong(opset, node, reason):
    # Depending on whether a provider behind it takes the node, either error gives the reason.
    with pytest.raises((epkit.UnsupportedModel, epkit.FallbackError), match=reason):
        open_session(f"g (float[1,1,9] x) => (float[a,b,c] y) {{ y = {node} }}", opset)
