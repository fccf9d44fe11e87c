"""Caches, states and experts at real sizes."""

import numpy as np
from sweep_testing import sweeps


@sweeps(1 << 16)
def test_sliding_cache(trial, queries, window):
    # A full cache of the size of the window has no unspecified rows.
    total = queries + window + trial.pick(0, 5)
    trial.check(
        "y, y1, y2 = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2,"
        f"local_window_size = {window}, sliding_window_cache = 1> (qkv, , , k, v, last, total)",
        {
            "qkv": trial.floats(1, queries, 8 * 32),
            "k": trial.floats(1, 2, window, 32),
            "v": trial.floats(1, 2, window, 32),
            "last": np.int32([total - 1]),
            "total": np.array(total, np.int32),
        },
    )


@sweeps(1 << 18)
def test_causal_convolution(trial, channels, length):
    taps = trial.pick(3, 4)
    trial.check(
        'y, y1 = com.microsoft.CausalConvWithState <activation = "silu"> (x, w, b, past)',
        {"x": trial.floats(2, channels, length), "past": trial.floats(2, channels, taps - 1)},
        {"w": trial.floats(channels, 1, taps), "b": trial.floats(channels)},
    )


@sweeps(1 << 21)
def test_linear_attention(trial, tokens, depth, width):
    trial.check(
        "y, y1 = com.microsoft.LinearAttention <q_num_heads = 1, kv_num_heads = 2>"
        "(q, k, v, past, decay, beta)",
        {
            "q": trial.floats(1, tokens, depth),
            "k": np.tanh(trial.floats(1, tokens, depth)) / np.float32(np.sqrt(depth)),
            "v": trial.floats(1, tokens, 2 * width),
            "past": trial.floats(1, 2, depth, width),
            "decay": -np.abs(trial.floats(1, tokens, 2, scale=0.1)),
            "beta": np.abs(np.tanh(trial.floats(1, tokens, 2))),
        },
    )


@sweeps(1 << 18)
def test_gated_rms_norm(trial, rows, size):
    trial.check(
        "y = com.microsoft.GatedRMSNorm (x, scale, gate)",
        {"x": trial.floats(rows, 2 * size), "gate": trial.floats(rows, 2 * size)},
        {"scale": trial.floats(size)},
    )


@sweeps(1 << 12)
def test_multimodal_rotary_embedding(trial, tokens):
    trial.check(
        "y = com.microsoft.MRotaryEmbedding <num_heads = 4, mrope_section = [24, 20, 20],"
        f"mrope_layout = {trial.pick(0, 1)}> (x, positions, cos, sin)",
        {"x": trial.floats(1, tokens, 512), "positions": trial.integers(4096, 3, 1, tokens)},
        {"cos": trial.floats(4097, 64), "sin": trial.floats(4097, 64)},
    )


SWIGLU = 'k = 2, normalize_routing_weights = 1, activation_type = "swiglu", swiglu_fusion = 1'


@sweeps(1 << 20)
def test_float_experts(trial, tokens, hidden, inner):
    trial.check(
        f"y = com.microsoft.MoE <{SWIGLU}> (x, logits, w1, b1, w2)",
        {"x": trial.floats(tokens, hidden), "logits": trial.floats(tokens, 4)},
        {
            "w1": trial.floats(4, 2 * inner, hidden, scale=hidden**-0.5),
            "b1": trial.floats(4, 2 * inner),
            "w2": trial.floats(4, hidden, inner),
        },
    )


@sweeps(1 << 20)
def test_quantized_experts(trial, tokens, hidden, inner):
    hidden, inner = (-(-size // 32) * 32 for size in (hidden, inner))
    trial.check(
        f"y = com.microsoft.QMoE <{SWIGLU}, block_size = 32> (x, logits, w1, s1, , w2, s2)",
        {"x": trial.floats(tokens, hidden), "logits": trial.floats(tokens, 4)},
        {
            "w1": trial.codes(4, 2 * inner, hidden // 2),
            "s1": trial.floats(4, 2 * inner, hidden // 32, scale=0.2 * hidden**-0.5),
            "w2": trial.codes(4, hidden, inner // 2),
            "s2": trial.floats(4, hidden, inner // 32),
        },
    )
