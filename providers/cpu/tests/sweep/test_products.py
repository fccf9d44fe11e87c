"""Matrix products, attention and recurrent layers at real sizes."""

import numpy as np
from sweep_testing import sweeps

PRODUCTS = 1 << 23


@sweeps(PRODUCTS)
def test_batched_matmul(trial, m, k, n):
    batch = trial.pick(4, 6, 12)
    a, b = trial.floats(batch, m, k), trial.floats(batch, k, n)
    trial.check("y = MatMul (a, b)", {"a": a}, {"b": b})


@sweeps(PRODUCTS)
def test_matmul_of_transposed_and_broadcast_stacks(trial, m, k, n):
    flip_a, flip_b = trial.pick((0, 1), (1, 0), (1, 1))
    a = trial.floats(*trial.pick((2, 3), (2, 1), (1, 1)), *((k, m) if flip_a else (m, k)))
    b = trial.floats(*trial.pick((2, 3), (1, 3), (1, 1)), *((n, k) if flip_b else (k, n)))
    turn = ["Identity", "Transpose <perm = [0, 1, 3, 2]>"]
    nodes = f"p = {turn[flip_a]} (a); q = {turn[flip_b]} (b); y = MatMul (p, q)"
    trial.check(nodes, {"a": a, "b": b})


@sweeps(PRODUCTS // 4)
def test_vectors_times_matrices(trial, k, n):
    batch = trial.pick(1, 4)
    trial.check(
        "t = Transpose <perm = [0, 2, 1]> (c); y = MatMul (a, b); y1 = MatMul (a, t)",
        {"a": trial.floats(batch, 1, k), "b": trial.floats(batch, k, n)},
        {"c": trial.floats(batch, n, k)},
    )


@sweeps(4 * PRODUCTS)
def test_gemm_with_its_epilogue(trial, m, k, n):
    flip_a, flip_b = trial.pick(0, 1), trial.pick(0, 1)
    trial.check(
        f"p = Gemm <transA = {flip_a}, transB = {flip_b}, alpha = 0.5> (a, b, c);"
        f"q = Add (p, z); y = {trial.pick('Relu', 'Gelu')} (q)",
        {"a": trial.floats(*((k, m) if flip_a else (m, k))), "z": trial.floats(m, n)},
        {"b": trial.floats(*((n, k) if flip_b else (k, n))), "c": trial.floats(n)},
    )


@sweeps(PRODUCTS // 8)
def test_matmul_of_other_types(trial, m, k, n):
    dtype = trial.pick(np.float64, np.int32, np.int64)
    a, b = trial.integers(9, 2, m, k).astype(dtype), trial.integers(9, k, n).astype(dtype)
    trial.check("y = MatMul (a, b)", {"a": a}, {"b": b})


@sweeps(PRODUCTS)
def test_einsum(trial, m, k, n):
    left, right = trial.pick("bmk", "bkm", "mbk"), trial.pick("bkn", "bnk", "kbn")
    sizes = {"b": trial.pick(1, 4), "m": m, "k": k, "n": n}
    a, b = (trial.floats(*(sizes[label] for label in labels)) for labels in (left, right))
    trial.check(f'y = Einsum <equation = "{left},{right}->bmn"> (a, b)', {"a": a, "b": b})


@sweeps(PRODUCTS // 4)
def test_spelt_out_attention(trial, queries, keys, size):
    heads = trial.pick(1, 4)
    trial.check(
        "t = Transpose <perm = [0, 1, 3, 2]> (k); s = MatMul (q, t); m = Add (s, mask);"
        "p = Softmax (m); y = MatMul (p, v)",
        {
            "q": trial.floats(1, heads, queries, size, scale=size**-0.5),
            "k": trial.floats(1, heads, keys, size),
            "v": trial.floats(1, heads, keys, size),
            "mask": trial.floats(1, 1, queries, keys),
        },
    )


@sweeps(1 << 17)
def test_attention_with_a_cache(trial, queries, past):
    heads, shared, size = trial.pick((4, 2, 64), (4, 4, 128), (2, 1, 32))
    trial.check(
        f"y, y1, y2 = Attention <is_causal = 1, q_num_heads = {heads}, kv_num_heads = {shared}>"
        '(q, k, v, "", past_k, past_v)',
        {
            "q": trial.floats(1, queries, heads * size),
            "k": trial.floats(1, queries, shared * size),
            "v": trial.floats(1, queries, shared * size),
            "past_k": trial.floats(1, shared, past, size),
            "past_v": trial.floats(1, shared, past, size),
        },
        opset=23,
    )


@sweeps(1 << 17)
def test_multi_head_attention(trial, queries, keys):
    heads, size = trial.pick((8, 64), (3, 32))
    lengths = {"q": queries, "k": keys, "v": keys}
    trial.check(
        f"y = com.microsoft.MultiHeadAttention <num_heads = {heads}> (q, k, v, bias)",
        {name: trial.floats(1, length, heads * size) for name, length in lengths.items()},
        {"bias": trial.floats(3 * heads * size)},
    )


@sweeps(1 << 16)
def test_group_query_attention(trial, queries, past):
    heads, shared, size = trial.pick((4, 2, 64), (2, 1, 32))
    total = past + queries
    trial.check(
        f"y, y1, y2 = com.microsoft.GroupQueryAttention <num_heads = {heads},"
        f"kv_num_heads = {shared}, do_rotary = 1> (q, k, v, past_k, past_v, last, total, cos, sin)",
        {
            "q": trial.floats(1, queries, heads * size, scale=0.5),
            "k": trial.floats(1, queries, shared * size),
            "v": trial.floats(1, queries, shared * size),
            "past_k": trial.floats(1, shared, past, size),
            "past_v": trial.floats(1, shared, past, size),
            "last": np.int32([total - 1]),
            "total": np.array(total, np.int32),
        },
        {"cos": trial.floats(total, size // 2), "sin": trial.floats(total, size // 2)},
    )


@sweeps(1 << 17)
def test_recurrent_layers(trial, rows, inputs, hidden):
    hidden = min(hidden, 1024 + hidden % 2)  # Its weights grow as its square.
    op, gates = trial.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, count = trial.pick(("forward", 1), ("bidirectional", 2))
    steps, batch = trial.pick((rows, 1), (2, rows))
    trial.check(
        f'y, y1 = {op} <hidden_size = {hidden}, direction = "{direction}"> (x, w, r, b)',
        {"x": trial.floats(steps, batch, inputs)},
        {
            "w": trial.floats(count, gates * hidden, inputs, scale=inputs**-0.5),
            "r": trial.floats(count, gates * hidden, hidden, scale=0.3 * hidden**-0.5),
            "b": trial.floats(count, 2 * gates * hidden),
        },
    )


@sweeps(1 << 12)
def test_determinants(trial, count):
    side = trial.pick(3, 16)
    trial.check("y = Det (x)", {"x": trial.floats(count, side, side)}, tolerance=1e-3)


@sweeps(1 << 15)
def test_fourier_transforms(trial, signals, length):
    x = trial.floats(signals, length, trial.pick(1, 2)).astype(np.float64)
    trial.check(f"y = DFT <inverse = {trial.pick(0, 1)}> (x)", {"x": x})
