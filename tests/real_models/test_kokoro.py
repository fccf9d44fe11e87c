"""Kokoro sums its pitch into a phase, and later takes the angle of bins that are nearly zero.

Rounding decides those angles: onnxruntime's waveform changes by most of its size when its own
optimizer is turned off. So the model is checked in four stretches, which together hold every node,
and each of which starts from onnxruntime's values.
"""

import numpy as np
import onnx
import pytest

import epkit
from benchmarks.agreement import TOLERANCE, relative_error
from benchmarks.catalog import MODELS
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session

PITCH = "/decoder/decoder/generator/f0_upsamp/Resize_output_0"
PHASE = "/decoder/decoder/generator/m_source/l_sin_gen/Resize_1_output_0"
SPECTRUM = "/decoder/decoder/generator/STFT_output_0"
MAGNITUDE_AND_ANGLE = "/decoder/decoder/generator/Concat_3_output_0"
FEEDS = MODELS["kokoro"].feeds(1)


def cut(outputs, fed=()):
    """The model with other outputs, and with inputs in place of the nodes that compute `fed`."""
    model = onnx.load(prepare(MODELS["kokoro"]))
    graph = model.graph
    for node in [node for node in graph.node if node.output[0] in fed]:
        graph.node.remove(node)
    del graph.output[:], graph.value_info[:]
    for values, names in ((graph.input, fed), (graph.output, outputs)):
        values.extend(onnx.helper.make_tensor_value_info(name, 1, None) for name in names)
    return model.SerializeToString()


def run(model, feeds):
    with epkit.InferenceSession(model, providers=["cpu"], strict=True) as session:
        return session.run(None, feeds)


@pytest.fixture(scope="module")
def expected():
    names = [PITCH, PHASE, SPECTRUM, MAGNITUDE_AND_ANGLE, "waveform"]
    return dict(zip(names, onnxruntime_session(cut(names)).run(None, FEEDS), strict=True))


@pytest.mark.parametrize(
    ("fed", "outputs"),
    [
        ([], [PITCH, PHASE]),
        ([PHASE], [SPECTRUM]),
        ([SPECTRUM], [MAGNITUDE_AND_ANGLE]),
        ([MAGNITUDE_AND_ANGLE], ["waveform"]),
    ],
    ids=["text to phase", "phase to spectrum", "spectrum to angles", "angles to waveform"],
)
def test_stretch(expected, fed, outputs):
    actual = run(cut(outputs, fed), FEEDS | {name: expected[name] for name in fed})
    assert relative_error(actual, [expected[name] for name in outputs]) <= TOLERANCE


def test_whole_model_gives_a_waveform_of_the_right_length(expected):
    (waveform,) = run(MODELS["kokoro"].path, FEEDS)
    assert waveform.shape == expected["waveform"].shape
    assert np.isfinite(waveform).all()
