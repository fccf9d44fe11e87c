"""The fused attention kernels, from each operator and from the exported pattern."""

import numpy as np
import pytest
from cpu_testing import assert_same, graph_model, normal, run_onnxruntime, run_reference
from cuda_testing import FLOATS, check_node, run_cuda
from onnx.helper import make_node

pytestmark = pytest.mark.usefixtures("small_gpu")
floats = pytest.mark.parametrize("dtype", FLOATS)


def operands(dtype, queries, keys, depth, *, heads=2, key_heads=2, batch=1):
    query = normal(batch, heads, queries, depth, dtype=dtype)
    return query, *(normal(batch, key_heads, keys, depth, dtype=dtype, seed=s) for s in (1, 2))


def check(*inputs, **attributes):
    kernels = check_node("Attention", *inputs, oracle=run_reference, opset=25, **attributes)
    on_tensor_cores = inputs[0].dtype != np.float32 and inputs[0].shape[2] > 1
    assert kernels["attention_tensor" if on_tensor_cores else "attention_scalar"] == 1
    assert not kernels.keys() & {"softmax", "gemm", "gemv"}


@floats
@pytest.mark.parametrize(
    ("queries", "keys", "depth"),
    [(1, 300, 32), (1, 5, 64), (1, 40, 128), (2, 1, 8), (65, 130, 32), (9, 64, 50), (17, 70, 128)],
)
def test_sizes(queries, keys, depth, dtype):
    check(*operands(dtype, queries, keys, depth, heads=1, key_heads=1))


@floats
def test_causal_with_grouped_heads_and_a_cache(either_order, dtype):
    query, key, value = operands(dtype, 10, 10, 16, heads=4)
    _, past_key, past_value = operands(dtype, 10, 60, 16)
    check(query, key, value, None, past_key, past_value, outputs=3, is_causal=1)


@floats
@pytest.mark.parametrize("boolean", [False, True])
def test_masks_that_hide_whole_rows_and_whole_tiles(boolean, dtype):
    visible = normal(2, 1, 5, 135) > -0.5
    visible[0, 0, 1] = False
    visible[1, 0, :, :128] = False
    bias = np.where(visible, normal(2, 1, 5, 135, seed=1), -np.inf).astype(dtype)
    check(*operands(dtype, 5, 135, 8, batch=2), visible if boolean else bias)


@floats
def test_window_softcap_and_valid_lengths(dtype):
    inputs = (*operands(dtype, 6, 80, 8, batch=3), None, None, None, np.array([80, 3, 66]))
    check(*inputs, is_causal=1, left_window_size=7, softcap=1.5)


def test_heads_beyond_the_fused_kernels_go_in_stages():
    inputs = operands(np.float32, 3, 5, 136, heads=4)
    assert check_node("Attention", *inputs, oracle=run_reference, opset=25, is_causal=1)["softmax"]


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_the_exported_pattern_keeps_its_meaning_for_hidden_rows(hidden):
    nodes = [
        make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "kt"], ["products"]),
        make_node("Div", ["products", "root"], ["scaled"]),
        make_node("Add", ["scaled", "mask"], ["scores"]),
        make_node("Softmax", ["scores"], ["weights"]),
        make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    feeds = dict(zip("qkv", operands(np.float32, 4, 6, 8, key_heads=1), strict=True))
    feeds["mask"] = np.triu(np.full((4, 6), hidden, np.float32))
    model = graph_model(nodes, feeds, {"root": np.float32(3)})
    outputs, kernels = run_cuda(model, feeds)
    assert_same(outputs, run_onnxruntime(model, feeds))
    assert kernels["attention_scalar"] == 1
    assert "softmax" not in kernels


def check_fused(op, *inputs, **attributes):
    kernels = check_node(f"com.microsoft.{op}", *inputs, **attributes)
    assert kernels["attention_scalar"] + kernels["attention_tensor"] == 1


PADDING = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 0]], np.int32)


@floats
@pytest.mark.parametrize("causal", [0, 1])
def test_microsoft_attention(causal, dtype):
    x, weights, bias, past = (
        normal(*shape, dtype=dtype) / 3 for shape in [(2, 3, 8), (8, 48), (48,), (2, 2, 2, 2, 8)]
    )
    inputs = (x, weights, bias, PADDING, past)
    check_fused("Attention", *inputs, outputs=2, num_heads=2, unidirectional=causal)


@floats
@pytest.mark.parametrize("causal", [0, 1])
def test_microsoft_multi_head_attention(causal, dtype):
    inputs = [normal(2, 3, 16, dtype=dtype, seed=seed) for seed in range(3)]
    inputs += [normal(48, dtype=dtype), PADDING, normal(1, 2, 3, 5, dtype=dtype)]
    inputs += [normal(2, 2, 2, 8, dtype=dtype, seed=seed) for seed in range(2)]
    check_fused("MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=causal)


@floats
@pytest.mark.parametrize(("batch", "tokens", "cached"), [(2, 5, 0), (2, 1, 6), (1, 3, 4)])
@pytest.mark.parametrize("extras", [{}, {"do_rotary": 1, "local_window_size": 3}])
def test_microsoft_group_query_attention(extras, batch, tokens, cached, dtype):
    total = cached + tokens
    inputs = [normal(batch, tokens, n * 16, dtype=dtype, seed=s) for s, n in enumerate([4, 2, 2])]
    inputs += [normal(batch, 2, cached, 16, dtype=dtype, seed=seed) for seed in range(2)]
    inputs += [np.full(batch, total - 1, np.int32), np.array(total, np.int32)]
    if extras:
        inputs += [function(normal(10, 8)).astype(dtype) for function in (np.cos, np.sin)]
    check_fused("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **extras)
