"""Nodes that have no kernel, and run in the simpler form that the toolkit gives them."""

import numpy as np
import pytest
from cpu_testing import assert_same, node_model, normal, run_cpu
from cuda_testing import check_node, cuda_session, run_cuda

import epkit
from libraries.toolkit.tests.decompositions.microsoft_cases import group_query, random_bytes


def test_einsum_is_a_product():
    check_node("Einsum", normal(2, 3, 4), normal(2, 5, 4), equation="bik,bjk->bij")


def test_attention_with_sinks():
    step = group_query(1, [6], 9, pairs=8, more=(None, None, normal(4)), constant=(6, 7, 8))
    model, feeds = step.model(static=False)
    assert_same(run_cuda(model, feeds)[0], run_cpu(model, feeds), 2e-5)


def test_rows_of_a_4_bit_table():
    inputs = random_bytes(6, 16), np.array([[5, 0]]), normal(6, 2)
    check_node("com.microsoft.GatherBlockQuantized", *inputs, block_size=16, constant=(0, 2))


def test_a_decomposition_that_makes_much_larger_tensors_is_left_to_the_cpu():
    image = random_bytes(1, 2, 20)
    check_node("MaxPool", image, kernel_shape=[2])
    with pytest.raises(epkit.FallbackError):
        cuda_session(node_model("MaxPool", image, kernel_shape=[16])[0])
