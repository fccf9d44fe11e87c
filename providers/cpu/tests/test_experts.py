"""MoE and QMoE. onnxruntime's CPU kernels lack some forms, so those have an oracle in numpy."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_cpu, run_node
from decoder_testing import microsoft_model
from hypothesis import given, strategies as st

import epkit

EXPERTS = 5
SWIGLU = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 0.8}
ACTIVATIONS = st.sampled_from(
    [
        *({"activation_type": name} for name in ("identity", "relu", "gelu", "silu")),
        {"activation_type": "swiglu", "swiglu_fusion": 1},
        {"activation_type": "swiglu", "swiglu_fusion": 1, **SWIGLU},
    ]
)
TOKENS = st.sampled_from([(1,), (2, 3), (37,)])


def weights(outputs, inputs, seed=0):
    return normal(EXPERTS, outputs, inputs, seed=seed) / np.float32(np.sqrt(inputs))


def routed(tokens, hidden):
    return normal(*tokens, hidden), normal(np.prod(tokens), EXPERTS, seed=1)


@examples(40)
@given(TOKENS, ACTIVATIONS, st.sampled_from([1, 2, 5]), st.tuples(*[st.booleans()] * 3))
def test_float_experts(tokens, activation, k, options):
    with_bias, normalizes, constant = options
    first = 19 * (1 + activation.get("swiglu_fusion", 0))
    biases = [normal(EXPERTS, size) if with_bias else None for size in (first, 24)]
    inputs = *routed(tokens, 24), weights(first, 24), biases[0], weights(24, 19), biases[1]
    attributes = {"k": k, "normalize_routing_weights": int(normalizes), **activation}
    check_node("com.microsoft.MoE", *inputs, constant=range(2, 6) if constant else (), **attributes)


def test_ties_and_more_tokens_than_an_expert_takes_at_once():
    inputs = normal(900, 8), np.zeros((900, EXPERTS), np.float32), weights(4, 8), None
    check_node("com.microsoft.MoE", *inputs, weights(8, 4), k=2, constant=(2, 4))


def test_no_tokens():
    inputs = *routed((0,), 8), weights(4, 8), None, weights(8, 4)
    assert run_node("com.microsoft.MoE", *inputs)[0].shape == (0, 8)


def pack(codes, bits):
    """Along the last axis, the first in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    groups = codes.reshape(*codes.shape[:-1], -1, each)
    return (groups << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def quantized_layer(outputs, inputs, bits, block_size, with_zeros):
    """The packed weights, scales and zero points, and the floats that they stand for."""
    random = np.random.default_rng([outputs, inputs])
    shape = (EXPERTS, outputs, inputs // block_size) if block_size else (EXPERTS, outputs)
    codes = random.integers(1 << bits, size=(EXPERTS, outputs, inputs))
    scales = random.uniform(0.2, 0.5, shape).astype(np.float32) / (1 << bits)
    zeros = random.integers(1 << bits, size=shape) if with_zeros else np.full(shape, 1 << bits - 1)

    def spread(x):
        return x.reshape(EXPERTS, outputs, -1).repeat(block_size or inputs, -1)

    floats = ((codes - spread(zeros)) * spread(scales)).astype(np.float32)
    return pack(codes, bits), scales, pack(zeros, bits) if with_zeros else None, floats


@examples(60)
@given(
    tokens=TOKENS,
    activation=ACTIVATIONS,
    bits=st.sampled_from([(4, 4), (8, 8), (2, 2), (4, 8)]),
    block_size=st.sampled_from([0, 16, 32]),
    with_zeros=st.booleans(),
    constant=st.sampled_from([(), range(2, 8), range(2, 13)]),
)
def test_quantized_experts(tokens, activation, bits, block_size, with_zeros, constant):
    hidden, inner = (64, 96) if block_size else (64, 40)
    first = inner * (1 + activation.get("swiglu_fusion", 0))
    w1, s1, z1, f1 = quantized_layer(first, hidden, bits[0], block_size, with_zeros)
    w2, s2, z2, f2 = quantized_layer(hidden, inner, bits[1], block_size, with_zeros)
    x, b1, b2 = routed(tokens, hidden), normal(EXPERTS, first), normal(EXPERTS, hidden, seed=1)
    shared = {"k": 2, "normalize_routing_weights": 1, **activation}
    inputs = *x, w1, s1, b1, w2, s2, b2, None, None, None, z1, z2
    options = {"constant": constant, "expert_weight_bits": bits[0], **shared}
    options |= {"block_size": block_size or None, "fc2_expert_weight_bits": bits[1]}
    expected = run_node("com.microsoft.MoE", *x, f1, b1, f2, b2, **shared)
    assert_same(run_node("com.microsoft.QMoE", *inputs, **options), expected, 1e-4)
    if bits[0] == bits[1]:
        # onnxruntime rounds the input of 8-bit blocks to int8.
        tolerance = 0.05 if block_size and bits[0] == 8 else 1e-4
        check_node("com.microsoft.QMoE", *inputs, tolerance=tolerance, **options)


def quantized_inputs(block_size=32):
    w1, s1, _, _ = quantized_layer(32, 64, 4, block_size, False)
    w2, s2, _, _ = quantized_layer(64, 32, 4, block_size, False)
    return [*routed((7,), 64), w1, s1, None, w2, s2, None]


@pytest.mark.parametrize("normalizes", [0, 1])
def test_router_weights(normalizes):
    inputs = *quantized_inputs(), *[None] * 6, np.abs(normal(7, EXPERTS))
    options = {"k": 3, "block_size": 32, "normalize_routing_weights": normalizes}
    check_node("com.microsoft.QMoE", *inputs, constant=(2, 3, 5, 6), **options)


def test_inputs_rounded_to_int8():
    options = {"block_size": 32, "accuracy_level": 4, "normalize_routing_weights": 1}
    check_node("com.microsoft.QMoE", *quantized_inputs(), tolerance=0.02, **options)


def test_weights_with_the_sizes_of_older_models():
    inputs = quantized_inputs(0)
    inputs[2], inputs[5] = inputs[2].reshape(EXPERTS, 64, 16), inputs[5].reshape(EXPERTS, 32, 32)
    options = {"constant": (2, 3, 5, 6), "normalize_routing_weights": 1}
    model, feeds = microsoft_model("QMoE", *inputs, **options)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 64
    expected = run_node("com.microsoft.QMoE", *quantized_inputs(0), **options)
    assert_same(run_cpu(model, feeds), expected, 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


GATED_UNITS = {
    "silu": lambda gate, linear: gate * sigmoid(gate) * linear,
    "geglu": lambda g, linear: g * sigmoid(np.sqrt(8 / np.pi) * (g + 0.044715 * g**3)) * linear,
    "swiglu": lambda gate, linear: (
        np.minimum(gate, 0.8) * sigmoid(1.7 * np.minimum(gate, 0.8)) * (linear.clip(-0.8, 0.8) + 1)
    ),
}


@pytest.mark.parametrize(
    ("name", "fusion"), [("silu", 0), ("swiglu", 0), ("swiglu", 2), ("geglu", 2)]
)
def test_gated_forms(name, fusion):
    x, logits = routed((9,), 24)
    gate, linear, down = weights(19, 24), weights(19, 24, seed=1), weights(24, 19)
    if fusion:
        layers = np.concatenate([gate, linear], 1), None, down
    else:
        layers = gate, None, down, None, linear
    options = {"activation_type": name, "swiglu_fusion": fusion, "normalize_routing_weights": 1}
    actual = run_node("com.microsoft.MoE", x, logits, *layers, **options, **SWIGLU)
    expected = [
        down[expert] @ GATED_UNITS[name](gate[expert] @ token, linear[expert] @ token)
        for token, expert in zip(x, logits.argmax(1), strict=True)
    ]
    assert_same(actual[0], np.float32(expected))


def route_weights(logits, **attributes):
    """Each expert gives only its bias, which is one-hot."""
    codes, scales = np.zeros((EXPERTS, 8, 8), np.uint8), np.zeros((EXPERTS, 8), np.float32)
    layers = codes, scales, None, codes, scales, np.eye(EXPERTS, 8, dtype=np.float32)
    inputs = normal(1, 8), np.float32([logits]), *layers
    (y,) = run_node("com.microsoft.QMoE", *inputs, k=2, expert_weight_bits=8, **attributes)
    return y[0, :EXPERTS]


def test_quantized_experts_are_normalized_only_on_request():
    assert_same(route_weights(np.log([1, 4, 2, 0.5, 2.5])), np.float32([0, 0.4, 0, 0, 0.25]))


def test_the_sparse_mixer_weighs_each_choice_against_close_rivals():
    actual = route_weights([10, 9.9, 9.75, 3, -2], use_sparse_mixer=1)
    assert_same(actual, np.float32([sigmoid(0.1), sigmoid(0.15), 0, 0, 0]))


def changed(index, array):
    inputs = [*quantized_inputs(), *[None] * 7]
    inputs[index] = array
    return inputs


@pytest.mark.parametrize("constant", [(), range(2, 8)])
@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        (changed(0, normal(7, 32)), {}, "does not fit experts of size 64"),
        (changed(1, normal(6, EXPERTS)), {}, "router_probs has the shape"),
        (changed(2, np.zeros((EXPERTS, 32), np.uint8)), {}, "expected weights of"),
        (changed(3, normal(EXPERTS, 32, 3)), {}, "the scales have the shape"),
        (changed(3, None), {}, "needs scales"),
        (changed(4, normal(EXPERTS, 3)), {}, "a bias of"),
        (changed(11, np.zeros((EXPERTS, 32, 2), np.uint8)), {}, "zero points have the shape"),
        (changed(14, normal(7, 2)), {}, "router_weights"),
        (quantized_inputs(), {"k": 6}, "there are 5 experts"),
        (quantized_inputs(), {"k": 0}, "k must be positive"),
        (quantized_inputs(), {"activation_type": "swiglu"}, "needs fc3's weights"),
        (quantized_inputs(), {"activation_type": "swiglu", "swiglu_fusion": 1}, "call for"),
        (quantized_inputs(), {"activation_type": "tanh"}, "not one of identity"),
        (quantized_inputs(), {"quant_type": "fp4"}, "export the model for the CPU"),
        (quantized_inputs(), {"weights_prepacked": 1}, "packed for a GPU"),
    ],
)
def test_bad_input(inputs, attributes, cause, constant):
    with pytest.raises(epkit.Error, match=cause):
        run_node("com.microsoft.QMoE", *inputs, constant=constant, block_size=32, **attributes)
