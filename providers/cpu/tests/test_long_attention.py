"""Attention over enough keys to be split between tasks, or to skip the keys that it cannot see."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, node_model, normal, run_cpu, run_node


def attention(q, k, v, mask):
    """In float64. A row that is masked from every key gives zeros."""
    k, v = (np.repeat(each, q.shape[1] // k.shape[1], axis=1).astype(float) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + mask
    peak = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(peak), 0, peak))
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v).astype(np.float32)


def operands(heads, kv_heads, queries, keys, size=24, value_size=24):
    return (
        3 * normal(2, heads, queries, size),
        normal(2, kv_heads, keys, size, seed=1),
        normal(2, kv_heads, keys, value_size, seed=2),
    )


@pytest.mark.parametrize("keys", [1, 3, 17, 255, 256, 1001])
@pytest.mark.parametrize(("size", "value_size"), [(1, 1), (7, 33), (64, 64), (80, 136)])
@pytest.mark.parametrize(("heads", "kv_heads", "queries"), [(1, 1, 1), (4, 2, 3), (7, 1, 1)])
def test_grouped_heads_while_decoding(heads, kv_heads, queries, size, value_size, keys):
    q, k, v = operands(heads, kv_heads, queries, keys, size, value_size)
    assert_same(run_node("Attention", q, k, v, opset=23)[0], attention(q, k, v, 0))


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
@pytest.mark.parametrize("padding", [1, 400, 699])
def test_padding_may_hide_whole_parts_of_the_keys(padding, hidden):
    q, k, v = operands(6, 2, 1, 700)
    mask = np.zeros((2, 1, 1, 700), np.float32)
    mask[0, ..., :padding] = mask[1, ..., -padding:] = hidden
    assert_same(run_node("Attention", q, k, v, mask, opset=23)[0], attention(q, k, v, mask))


def test_one_head_of_a_group_may_be_masked_from_every_key():
    q, k, v = operands(6, 2, 1, 700)
    mask = np.zeros((1, 6, 1, 700), np.float32)
    mask[:, 1] = -np.inf
    assert_same(run_node("Attention", q, k, v, mask, opset=23)[0], attention(q, k, v, mask))


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (1, 700), (30, 9), (70, 400)])
def test_a_nan_in_a_query_or_a_key_is_passed_on(queries, keys):
    q, k, v = operands(4, 2, queries, keys)
    q[0, 1, 0, 0] = k[1, 0, -1, 0] = np.nan
    (y,) = run_node("Attention", q, k, v, opset=23)
    assert np.isnan(y[0, 1, 0]).all()
    with np.errstate(invalid="ignore"):
        assert_same(y, attention(q, k, v, 0))


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e9])
@pytest.mark.parametrize("mask_rows", [1, 70])
def test_a_prompt_with_padding_at_either_end(mask_rows, hidden):
    q, k, v = operands(4, 2, 70, 500)
    mask = np.zeros((2, 1, mask_rows, 500), np.float32)
    mask[0, ..., :400] = mask[1, ..., 100:] = hidden
    assert_same(run_node("Attention", q, k, v, mask, opset=23)[0], attention(q, k, v, mask))


def test_one_query_of_a_prompt_may_be_masked_from_every_key():
    q, k, v = operands(2, 2, 130, 300)
    mask = normal(130, 300)
    mask[[0, 77, 129]] = -np.inf
    assert_same(run_node("Attention", q, k, v, mask, opset=23)[0], attention(q, k, v, mask))


@pytest.mark.parametrize("direction", [1, -1])
def test_the_largest_score_may_come_in_any_block_of_keys(direction):
    q, k, v = operands(1, 1, 70, 1000)
    mask = np.float32(direction * np.arange(1000) / 4 - 120)[None]
    assert_same(run_node("Attention", q, k, v, mask, opset=23)[0], attention(q, k, v, mask), 1e-4)


def test_values_whose_sum_would_overflow():
    q, k, v = operands(1, 1, 70, 300)
    (y,) = run_node("Attention", 0 * q, k, np.full_like(v, 1e38), opset=23)
    assert_same(y, np.full_like(y, 1e38))


@pytest.mark.parametrize(("heads", "queries", "causal"), [(6, 1, 0), (2, 600, 1)])
def test_the_number_of_threads_changes_no_bit(heads, queries, causal):
    q, k, v = (each[:1] for each in operands(heads, 2, queries, 3000))
    model, feeds = node_model("Attention", q, k, v, opset=23, is_causal=causal)
    np.testing.assert_equal(run_cpu(model, feeds, threads=1), run_cpu(model, feeds, threads=2))


@pytest.mark.parametrize("window", [-1, 5, 300])
@pytest.mark.parametrize("extra", [{}, {"softcap": 2.0}, {"smooth_softmax": 1}], ids=str)
@pytest.mark.parametrize(("cached", "fresh"), [(900, 1), (900, 3), (450, 70), (0, 800)])
def test_a_long_cache_or_prompt(cached, fresh, extra, window):
    q, k, v = (normal(1, fresh, heads * 16, seed=i) for i, heads in enumerate((6, 2, 2)))
    pasts = [normal(1, 2, cached, 16, seed=seed) for seed in (3, 4)]
    total = cached + fresh
    check_node(
        "com.microsoft.GroupQueryAttention",
        *(2 * q, k, v, *pasts, np.int32([total - 1]), np.int32(total)),
        outputs=3,
        num_heads=6,
        kv_num_heads=2,
        local_window_size=window,
        **extra,
    )
