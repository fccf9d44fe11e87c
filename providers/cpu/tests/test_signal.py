"""Fourier transforms against numpy's, windows and filter banks."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node, run_reference
from hypothesis import given, strategies as st
from onnx import TensorProto

import epkit

TRANSFORMS = {(0, 0): np.fft.fft, (0, 1): np.fft.rfft, (1, 0): np.fft.ifft, (1, 1): np.fft.irfft}


def to_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def to_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@pytest.mark.parametrize("length", [1, 2, 3, 8, 20, 31, 37, 74, 400, 512, 1001, 4099, 31 * 29 * 6])
def test_any_length_is_exact_to_double_precision(length):
    x = normal(3, length, 2, dtype=np.float64)
    assert_same(run_node("DFT", x), [to_parts(np.fft.fft(to_complex(x)))], 1e-11)


@examples(60)
@given(st.data(), st.sampled_from(sorted(TRANSFORMS)), st.none() | st.integers(1, 50))
def test_dft_agrees_with_numpy(data, kind, length):
    inverse, onesided = kind
    shape = data.draw(st.lists(st.integers(2, 7), min_size=2, max_size=3))
    axis = data.draw(st.integers(0, len(shape) - 1))
    x = normal(*shape, 1 + inverse if onesided else data.draw(st.integers(1, 2)))
    expected = to_parts(TRANSFORMS[kind](to_complex(x), length, axis)).astype(np.float32)
    inputs = x, None if length is None else np.array(length)
    options = {"inverse": inverse, "onesided": onesided}
    assert_same(run_node("DFT", *inputs, np.array(axis - x.ndim), **options), [expected])
    assert_same(run_node("DFT", *inputs, axis=axis, opset=17, **options), [expected])


@examples(30)
@given(
    st.integers(1, 45),
    st.integers(1, 120),
    st.sampled_from([(1, 1), (1, 0), (2, 0)]),
    st.booleans(),
)
def test_stft_agrees_with_numpy(length, hop, kind, windowed):
    parts, onesided = kind
    x, window = normal(3, 100, parts), normal(length) if windowed else None
    frames = np.lib.stride_tricks.sliding_window_view(to_complex(x), length, axis=1)[:, ::hop]
    expected = TRANSFORMS[0, onesided](frames * (window if windowed else 1))
    y = run_node("STFT", x, np.array(hop), window, np.array(length), onesided=onesided)
    assert_same(y, [to_parts(expected).astype(np.float32)])


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op, periodic):
    check_node(op, np.array(21), periodic=periodic, output_datatype=TensorProto.DOUBLE)


@pytest.mark.parametrize(("filters", "length", "rate"), [(80, 400, 16000), (13, 63, 22050)])
def test_mel_weight_matrix(filters, length, rate):
    edges = np.float32(20), np.float32(7600)
    check_node("MelWeightMatrix", *np.array([filters, length, rate]), *edges, oracle=run_reference)


SIGNAL = normal(1, 8, 1)


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [
        ("DFT", (normal(1, 8, 3),), "last axis"),
        ("DFT", (SIGNAL, np.array(0)), "must be positive"),
        ("DFT", (SIGNAL, None, np.array(-1)), "last axis"),
        ("STFT", (SIGNAL, np.array(0)), "frame step"),
        ("STFT", (SIGNAL, np.array(1), None, np.array(9)), "do not fit"),
        ("STFT", (SIGNAL, np.array(1), normal(3), np.array(4)), "window"),
        ("HannWindow", (np.array(-1),), "negative"),
        ("MelWeightMatrix", (*np.array([8, 16, 8000]), *np.float32([0, 9000])), "sample rate"),
    ],
)
def test_bad_input_names_its_cause(op, inputs, cause):
    with pytest.raises(epkit.InvalidInput, match=cause):
        run_node(op, *inputs)
