"""Nodes that have no kernel, and run in the simpler form that the toolkit gives them."""

import pytest
from cpu_testing import assert_same, node_model, normal, run_cpu, run_reference
from cuda_testing import FLOATS, check_node, cuda_session, run_cuda

import epkit
from libraries.toolkit.tests.decompositions.microsoft_cases import group_query, random_bytes


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("equation", "shapes", "kernel"),
    [
        ("bhqd,bhkd->bhqk", [(2, 2, 9, 8), (2, 2, 5, 8)], "gemm"),
        ("...d,ed", [(2, 5, 16), (7, 16)], "gemm"),
        ("bi,bj->bji", [(2, 3), (2, 4)], "elementwise"),
    ],
)
def test_einsum_is_one_launch_in_its_own_type(equation, shapes, kernel, dtype):
    inputs = (normal(*shape, dtype=dtype) for shape in shapes)
    assert check_node("Einsum", *inputs, equation=equation, opset=28, oracle=run_reference) == {
        kernel: 1
    }


def test_attention_with_sinks():
    step = group_query(1, [6], 9, pairs=8, more=(None, None, normal(4)), constant=(6, 7, 8))
    model, feeds = step.model(static=False)
    assert_same(run_cuda(model, feeds)[0], run_cpu(model, feeds), 2e-5)


def test_a_decomposition_that_makes_much_larger_tensors_is_left_to_the_cpu():
    image = random_bytes(1, 2, 20)
    check_node("MaxPool", image, kernel_shape=[2])
    with pytest.raises(epkit.FallbackError):
        cuda_session(node_model("MaxPool", image, kernel_shape=[16])[0])
