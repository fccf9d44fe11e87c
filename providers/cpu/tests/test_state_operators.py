"""Convolutions and linear attentions that carry a state, and the operators around them."""

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    examples,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
    run_reference,
)
from decoder_testing import int32, microsoft_model, run_both_ways
from hypothesis import given, strategies as st
from quantized_testing import codes, scales

import epkit

RULES = st.sampled_from(["linear", "gated", "delta", "gated_delta"])
TOKENS = st.sampled_from([1, 3, 6, 26, 53])


def check_with_state(model, feeds, past, oracle=run_onnxruntime):
    actual = run_both_ways(model, feeds, {"y1": past}) if past in feeds else run_cpu(model, feeds)
    assert_same(actual, oracle(model, feeds), 5e-5)


@examples(60)
@given(
    form=st.sampled_from(["onnx", "channels first", "channels last", "packed"]),
    length=TOKENS,
    taps=st.sampled_from([2, 3, 4]),
    dilation=st.sampled_from([1, 3]),
    activation=st.sampled_from(["none", "silu"]),
    given_inputs=st.tuples(st.booleans(), st.booleans()),
)
def test_causal_convolution(form, length, taps, dilation, activation, given_inputs):
    x, state = normal(2, 6, length), normal(2, 6, (taps - 1) * dilation, seed=1)
    weights, bias = normal(6, 1, taps), normal(6) if given_inputs[0] else None
    options = {"outputs": 2, "dilation": dilation, "activation": activation}
    if form == "packed":
        inputs = normal(length + 2, 6), weights, int32(0, 2, length + 2), bias, state
        check_with_state(*microsoft_model("VarlenCausalConvWithState", *inputs, **options), "x4")
        return
    if form == "channels last":
        x, state = (each.transpose(0, 2, 1).reshape(2, -1, 2, 3).copy() for each in (x, state))
        options["channels_last"] = 1
    inputs = x, weights, bias, state if given_inputs[1] else None
    if form == "onnx":
        model, feeds = node_model("CausalConvWithState", *inputs, opset=29, **options)
        check_with_state(model, feeds, "x3", run_reference)
    else:
        check_with_state(*microsoft_model("CausalConvWithState", *inputs, **options), "x3")


@pytest.mark.parametrize("taps", [1, 3, 4])
def test_causal_convolution_of_one_token(taps):
    inputs = normal(2, 6, 1), normal(6, 1, taps), normal(6), normal(2, 6, taps - 1)
    check_node("com.microsoft.CausalConvWithState", *inputs, outputs=2)


def test_a_convolution_without_tokens_keeps_its_state():
    inputs = normal(2, 3, 0), normal(3, 1, 3), None, normal(2, 3, 2)
    assert_same(run_node("CausalConvWithState", *inputs, outputs=2, opset=29), [*inputs[::3]])


@examples(60)
@given(
    heads=st.sampled_from([(2, 2, 2), (4, 2, 2), (2, 2, 4), (4, 1, 2), (1, 2, 4)]),
    tokens=TOKENS,
    rule=RULES,
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    forgetting=st.sampled_from([0.1, 30]),
)
def test_linear_attention(heads, tokens, rule, options, forgetting):
    with_past, decay_by_element, shared_beta = options
    inputs = (
        normal(2, tokens, heads[0] * 5),
        normal(2, tokens, heads[1] * 5, seed=1) / 3,
        normal(2, tokens, heads[2] * 19),
        normal(2, heads[2], 5, 19) if with_past else None,
        -forgetting * np.abs(normal(2, tokens, heads[2] * (5 if decay_by_element else 1))),
        scales(2, tokens, 1 if shared_beta else heads[2], around=0.5),
    )
    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule}
    check_with_state(*microsoft_model("LinearAttention", *inputs, outputs=2, **attributes), "x3")


@examples(60)
@given(
    layout=st.sampled_from(["batch", "uniform", "ragged"]),
    packed=st.booleans(),
    length=TOKENS,
    rule=RULES,
    activation=st.sampled_from(["none", "softplus", "sigmoid"]),
    decay_by_element=st.booleans(),
)
def test_gated_delta_net(layout, packed, length, rule, activation, decay_by_element):
    tokens = (2, length) if layout == "batch" else (2 * length,)
    qkv = [normal(*tokens, 2, 5), normal(*tokens, 2, 5, seed=1), normal(*tokens, 4, 19)]
    if packed:
        qkv = [np.concatenate([x.reshape(*tokens, -1) for x in qkv], -1), None, None]
    gate = (4, 5) if decay_by_element else (4,)
    activation = activation if "gated" in rule else "none"
    inputs = (
        *qkv,
        int32(0, 1, 2 * length) if layout == "ragged" else None,
        -np.abs(normal(*tokens, *gate)) if "gated" in rule else None,
        normal(*tokens, 4) if "delta" in rule else None,
        normal(2, 4, 19, 5),
        *((normal(4), normal(*gate, seed=1)) if activation != "none" else ()),
    )
    options = {"update_rule": rule, "gate_activation": activation, "beta_activation": "sigmoid"}
    model, feeds = microsoft_model("GatedDeltaNet", *inputs, outputs=2, qk_l2_norm=1, **options)
    check_with_state(model, feeds, "x6")


def test_gated_delta_net_normalizes_tiny_keys():
    inputs = normal(1, 3, 1, 4) * 1e-6, normal(1, 3, 1, 4, seed=1) * 1e-3, normal(1, 3, 1, 4)
    check_node("com.microsoft.GatedDeltaNet", *inputs, update_rule="linear", qk_l2_norm=1)


def test_gates():
    a, b = normal(2, 5, 4) * 20, normal(2, 5, 4, seed=1)
    check_node("com.microsoft.LinearAttentionGate", a, normal(4), normal(4, seed=1), b, outputs=2)
    check_node("com.microsoft.LinearAttentionGate", a, normal(4), normal(4, seed=1))
    check_node("com.microsoft.GatedAdd", a, b, normal(2, 5, 1))


@pytest.mark.parametrize("attributes", [{}, {"activation": "sigmoid", "epsilon": 0.5}])
def test_gated_rms_norm(attributes):
    inputs = normal(2, 5, 57), normal(19), normal(2, 5, 57, seed=1)
    check_node("com.microsoft.GatedRMSNorm", *inputs, **attributes)


@examples(30)
@given(st.booleans(), st.booleans(), st.booleans(), st.sampled_from([(6, 3, 3), (1, 4, 2)]))
def test_multimodal_rotary_embedding(flat, interleaved, layout, sections):
    pairs = sum(sections)
    inputs = (
        normal(2, 5, 72) if flat else normal(2, 3, 5, 24),
        (codes(3, 2, 5) % 9).astype(np.int64),
        *(normal(9, pairs, seed=seed) for seed in range(2)),
    )
    attributes = {"mrope_section": sections, "mrope_layout": int(layout), "scale": 1.5}
    attributes |= {"interleaved": int(interleaved), "rotary_embedding_dim": 2 * pairs}
    check_node("com.microsoft.MRotaryEmbedding", *inputs, num_heads=3, **attributes)


X, TAPS, ANGLES = normal(1, 2, 8), normal(2, 1, 3), normal(4, 2)
HEADS = normal(3, 2, 4)
CONV = {"outputs": 2}
LINEAR = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear", "outputs": 2}
ROTARY = {"mrope_section": [1, 1, 0], "num_heads": 2}
UNGATED = {"update_rule": "linear"}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "cause"),
    [
        ("CausalConvWithState", (X, normal(3, 1, 3)), CONV, "do not fit 2 channels"),
        ("CausalConvWithState", (X, TAPS, normal(3)), CONV, "bias"),
        ("CausalConvWithState", (X, TAPS, None, X), CONV, "past state has the shape"),
        ("CausalConvWithState", (X, TAPS), CONV | {"dilation": 0}, "dilation"),
        ("CausalConvWithState", (X, TAPS), CONV | {"dilation": 1 << 62}, "overflows"),
        ("CausalConvWithState", (X, TAPS), CONV | {"state_window": 2}, "without state_window"),
        ("VarlenCausalConvWithState", (ANGLES, TAPS, int32(0, 5), None, X), CONV, "from 0 to 4"),
        ("LinearAttention", (X, normal(1, 2, 12), X), LINEAR, "do not fit"),
        ("LinearAttention", (X, X, X), LINEAR | {"kv_num_heads": 0}, "0 value heads"),
        ("LinearAttention", (X, X, X), LINEAR | {"update_rule": "gated"}, "needs decay"),
        ("GatedDeltaNet", (HEADS, HEADS, HEADS, int32(0, 4, 3)), UNGATED, "from 0 to 3"),
        ("GatedDeltaNet", (HEADS, HEADS, HEADS), UNGATED, "batch size"),
        ("GatedDeltaNet", (X, *[None] * 5, normal(1, 2, 4, 4)), UNGATED, "does not fit a state"),
        ("GatedRMSNorm", (X, normal(3), X), {}, "scale"),
        ("GatedRMSNorm", (X, normal(4), ANGLES), {}, "gate"),
        ("GatedAdd", (X, X, X, normal(8, 1)), {}, "MatMul and Sigmoid"),
        ("MRotaryEmbedding", (X, np.full((3, 1, 2), 4), ANGLES, ANGLES), ROTARY, "position 4"),
        ("MRotaryEmbedding", (X, np.zeros((1, 2), int), ANGLES, ANGLES), ROTARY, "position_ids"),
    ],
)
def test_bad_input(op_type, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_cpu(*microsoft_model(op_type, *inputs, **attributes))
