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
from hypothesis import given, strategies as st
from quantized_testing import codes, scales

import epkit

lengths = st.sampled_from([1, 2, 5, 19])
head_counts = st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)])


def optional(**attributes):
    return st.fixed_dictionaries(
        {}, optional={k: st.sampled_from(v) for k, v in attributes.items()}
    )


def joined(x):
    """From [batch, head, sequence, element] to [batch, sequence, hidden]."""
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def ones_and_zeros(*shape):
    mask = (normal(*shape, seed=7) > -0.7).astype(np.int32)
    mask[..., 0] = 1
    return mask


@examples(120)
@given(
    heads=head_counts,
    queries=lengths,
    keys=lengths,
    flat=st.booleans(),
    cache=st.sampled_from(["none", "past", "lengths"]),
    mask_kind=st.sampled_from(["none", "bool", "float", "short"]),
    attributes=optional(
        is_causal=[1],
        scale=[0.3],
        softcap=[2.0],
        left_window_size=[0, 3],
        right_window_size=[0, 2],
        qk_matmul_output_mode=[2, 3],
    ),
)
def test_attention(heads, queries, keys, flat, cache, mask_kind, attributes):
    q, k = normal(2, heads[0], queries, 8), normal(2, heads[1], keys, 8, seed=1)
    v = normal(2, heads[1], keys, 5)
    if flat:
        q, k, v = map(joined, (q, k, v))
        attributes |= {"q_num_heads": heads[0], "kv_num_heads": heads[1]}
    past = (
        (normal(2, heads[1], 3, 8), normal(2, heads[1], 3, 5)) if cache == "past" else (None,) * 2
    )
    total = keys + 3 * (cache == "past")
    mask = {
        "none": None,
        "bool": normal(queries, total) > -0.3,
        "float": normal(2, 1, queries, total),
        "short": normal(heads[0], queries, max(total - 1, 1)),
    }[mask_kind]
    valid = np.array([keys, keys // 2]) if cache == "lengths" else None
    outputs = 4 if "qk_matmul_output_mode" in attributes else 3 if cache == "past" else 1
    inputs = (q, k, v, mask, *past, valid)
    check_node("Attention", *inputs, outputs=outputs, opset=25, oracle=run_reference, **attributes)


@examples(50)
@given(
    heads=st.sampled_from([(2, 2, 0), (4, 2, 0), (2, 2, 6)]),
    tokens=st.sampled_from([1, 6]),
    rule=st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_linear_attention(heads, tokens, rule, options):
    with_past, decay_by_element, shared_beta = options
    states = heads[2] or heads[1]
    decay = -np.abs(normal(2, tokens, states * (5 if decay_by_element else 1)))
    inputs = (
        normal(2, tokens, heads[0] * 5),
        normal(2, tokens, heads[1] * 5, seed=1) / 3,
        normal(2, tokens, states * 19),
        normal(2, states, 5, 19) if with_past else None,
        decay if "gated" in rule else None,
        scales(2, tokens, 1 if shared_beta else states, around=0.5) if "delta" in rule else None,
    )
    counts = dict(zip(("q_num_heads", "kv_num_heads", "v_num_heads"), heads, strict=True))
    attributes = {"update_rule": rule, "outputs": 3, "opset": 29, **counts}
    check_node("LinearAttention", *inputs, oracle=run_reference, **attributes)


def test_attention_in_double_is_expanded():
    q, k, v = (normal(1, 2, 3, 4, dtype=np.float64, seed=seed) for seed in range(3))
    check_node("Attention", q, k, v, opset=23, oracle=run_reference, tolerance=1e-7, is_causal=1)


@examples(40)
@given(st.booleans(), st.booleans(), st.booleans(), st.sampled_from([8, 24]))
def test_rotary_embedding(flat, interleaved, with_ids, width):
    x = normal(2, 3, 5, 24)
    x = joined(x) if flat else x
    attributes = {"interleaved": int(interleaved), "rotary_embedding_dim": width, "num_heads": 3}
    caches = [normal(*([9] if with_ids else [2, 5]), width // 2, seed=seed) for seed in range(2)]
    ids = (codes(2, 5) % 9).astype(np.int64) if with_ids else None
    check_node("RotaryEmbedding", x, *caches, ids, opset=23, oracle=run_reference, **attributes)
    if with_ids:
        for positions in (ids, np.array([3])):
            check_node("com.microsoft.RotaryEmbedding", x, positions, *caches, **attributes)


@examples(50)
@given(
    tokens=lengths,
    past=st.sampled_from([0, 3]),
    mask_kind=st.sampled_from(["none", "ends", "ranges", "keys", "pairs"]),
    with_bias=st.booleans(),
    attributes=optional(unidirectional=[1], scale=[0.4], mask_filter_value=[-3.0]),
)
def test_microsoft_attention(tokens, past, mask_kind, with_bias, attributes):
    total = past + tokens
    mask = {
        "none": None,
        "ends": np.array([total, 1], np.int32),
        "ranges": np.array([total, total, 0, min(past, 1)], np.int32),
        "keys": ones_and_zeros(2, total),
        "pairs": ones_and_zeros(2, tokens, total),
    }[mask_kind]
    cache = normal(2, 2, 3, past, 4) if past else None
    bias = normal(1, 3, tokens, total) if with_bias and not past else None
    inputs = (normal(2, tokens, 10), normal(10, 36) / 3, normal(36), mask, cache, bias)
    options = {"num_heads": 3, "outputs": 2 if past else 1, "constant": (1, 2), **attributes}
    check_node("com.microsoft.Attention", *inputs, **options)


def test_microsoft_attention_with_wider_values():
    inputs = normal(2, 5, 6), normal(6, 20), normal(20)
    check_node("com.microsoft.Attention", *inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 12])


@pytest.mark.parametrize("past", [None, normal(2, 2, 2, 3, 4)])
def test_quantized_attention(past):
    weights = codes(16, 24, dtype=np.int8, spread=15)
    inputs = (
        codes(2, 5, 16),
        weights,
        normal(24),
        scales(),
        scales(24),
        np.array([5, 3], np.int32),
    )
    zeros = np.uint8(120), np.zeros(24, np.int8)
    outputs = 1 if past is None else 2
    check_node("com.microsoft.QAttention", *inputs, *zeros, past, num_heads=2, outputs=outputs)


@examples(50)
@given(
    queries=lengths,
    source=st.sampled_from(["self", "past", "cross", "cached cross"]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
)
def test_multi_head_attention(queries, source, options):
    with_bias, with_mask, with_score_bias, causal = options
    keys = 7 if "cross" in source else queries
    k, v = normal(2, 3, keys, 4, seed=1), normal(2, 3, keys, 4, seed=2)
    past = [normal(2, 3, 6, 4, seed=seed) if source == "past" else None for seed in range(2)]
    total = keys + 6 * (source == "past")
    inputs = (
        normal(2, queries, 12),
        *((k, v) if source == "cached cross" else (joined(k), joined(v))),
        normal(36) if with_bias else None,
        ones_and_zeros(2, total) if with_mask else None,
        normal(2, 1, queries, total) if with_score_bias else None,
        *past,
    )
    attributes = {"num_heads": 3, "unidirectional": int(causal and "cross" not in source)}
    outputs = 3 if source == "past" else 1
    check_node("com.microsoft.MultiHeadAttention", *inputs, outputs=outputs, **attributes)


def test_multi_head_attention_with_packed_inputs():
    """onnxruntime has these forms only on GPUs, so the oracle gets the parts."""
    packed = normal(2, 5, 3, 3, 4)
    parts = [packed[:, :, :, index].reshape(2, 5, 12) for index in range(3)]
    op = "com.microsoft.MultiHeadAttention"
    expected = run_onnxruntime(*node_model(op, *parts, num_heads=3))
    assert_same(run_node(op, packed, num_heads=3), expected)
    assert_same(run_node(op, parts[0], packed[:, :, :, 1:], num_heads=3), expected)


@examples(100)
@given(
    heads=head_counts,
    phase=st.sampled_from(["prompt", "padded prompt", "chunk", "token", "token in buffer"]),
    packed=st.booleans(),
    extras=st.sets(st.sampled_from(["bias", "sinks", "positions"])),
    attributes=optional(
        do_rotary=[1],
        rotary_interleaved=[1],
        local_window_size=[3],
        softcap=[1.5],
        scale=[0.2],
        smooth_softmax=[1],
    ),
)
def test_group_query_attention(heads, phase, packed, extras, attributes):
    tokens, capacity, totals = {
        "prompt": (6, 0, [6, 6]),
        "padded prompt": (6, 0, [6, 4]),
        "chunk": (5, 4, [9]),
        "token": (1, 7, [8, 5]),
        "token in buffer": (1, 12, [8, 5]),
    }[phase]
    batch, total = len(totals), max(totals)
    qkv = [normal(batch, tokens, heads[index > 0] * 16, seed=index) for index in range(3)]
    rotates = "do_rotary" in attributes
    positions = np.array([range(end - tokens, end) for end in np.maximum(totals, tokens)])
    inputs = (
        *([np.concatenate(qkv, -1), None, None] if packed else qkv),
        *(normal(batch, heads[1], capacity, 16, seed=seed) for seed in range(2)),
        np.array(totals, np.int32) - 1,
        np.int32(total),
        *(normal(20, 8, seed=seed) if rotates else None for seed in range(2)),
        positions + 2 if rotates and "positions" in extras else None,
        normal(batch, 1, tokens, total) if "bias" in extras else None,
        normal(heads[0]) if "sinks" in extras else None,
    )
    attributes |= {"num_heads": heads[0], "kv_num_heads": heads[1]}
    model, feeds = node_model("com.microsoft.GroupQueryAttention", *inputs, outputs=3, **attributes)
    actual, expected = run_cpu(model, feeds), run_onnxruntime(model, feeds)
    assert [y.shape for y in actual] == [y.shape for y in expected]
    for entry, length in enumerate(totals):  # What lies in the padding is unspecified.
        assert_same(actual[0][entry, :length], expected[0][entry, :length], 2e-5)
        for got, wanted in zip(actual[1:], expected[1:], strict=True):
            assert_same(got[entry, :, :length], wanted[entry, :, :length])


X, HEADS, CACHE = normal(1, 2, 8), normal(1, 2, 2, 4), normal(4, 2)
GROUPED = {"num_heads": 2, "kv_num_heads": 2, "outputs": 3}


def int32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("Attention", (X, X, X), {"q_num_heads": 3, "kv_num_heads": 3}, "3 heads"),
        ("Attention", (HEADS, HEADS, normal(1, 2, 3, 4)), {}, "do not fit values"),
        ("Attention", (HEADS, HEADS, HEADS, normal(2, 3)), {}, "mask"),
        ("Attention", (HEADS, HEADS, HEADS, None, None, None, [3]), {}, "nonpad_kv_seqlen is 3"),
        ("RotaryEmbedding", (HEADS, CACHE, CACHE, [[0, 4]]), {}, "position 4"),
        ("com.microsoft.MultiHeadAttention", (X, X, X), {}, "num_heads"),
        ("com.microsoft.MultiHeadAttention", (X, X, X), {"num_heads": 2.0}, "num_heads"),
        ("com.microsoft.MultiHeadAttention", (X, X, X, normal(5)), {"num_heads": 2}, "bias"),
        ("com.microsoft.Attention", (X, normal(8, 10)), {"num_heads": 1}, "do not split"),
        (
            "com.microsoft.Attention",
            (X, normal(8, 6)),
            {"num_heads": 1, "do_rotary": 1},
            "do_rotary",
        ),
        (
            "com.microsoft.GroupQueryAttention",
            (X, X, X, HEADS, HEADS, int32(9), int32(4)),
            GROUPED,
            "seqlens_k is 9",
        ),
        (
            "com.microsoft.GroupQueryAttention",
            (X, X, X, HEADS, HEADS, int32(9), int32(10)),
            GROUPED,
            "8 earlier tokens",
        ),
        (
            "com.microsoft.GroupQueryAttention",
            (X, X, X, HEADS, HEADS, int32(3), int32(4)),
            GROUPED | {"outputs": 4},
            "qk_output must be 1 or 2",
        ),
    ],
)
def test_bad_input(op, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(op, *inputs, opset=24, **attributes)
