"""The losses, which run as their expansions, and the optimisers."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, node_model, normal, run_cpu, run_reference
from onnx import helper

import epkit

DOMAIN = "ai.onnx.preview.training"
OPTIMISERS = [
    ("Momentum", 1, {"alpha": 0.9, "beta": 0.3, "mode": "standard"}),
    ("Momentum", 1, {"alpha": 0.9, "beta": 0.3, "mode": "nesterov"}),
    ("Adagrad", 1, {"decay_factor": 0.1}),
    ("Adam", 2, {"norm_coefficient_post": 0.01}),
]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_losses_ignore_a_label(op, reduction):
    labels = np.array([[0, -100], [3, 1], [2, 2]])
    inputs = normal(3, 4, 2), labels, np.abs(normal(4))
    check_node(op, *inputs, reduction=reduction, ignore_index=-100, oracle=run_reference)


def optimiser_model(op, states, attributes, count):
    tensors = [np.abs(normal(2, 3, seed=seed)) for seed in range(2 * (2 + states))]
    options = {"outputs": 2 * (1 + states), "norm_coefficient": 0.1, **attributes}
    model, feeds = node_model(f"{DOMAIN}.{op}", np.float32(0.1), count, *tensors, **options)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return model, feeds


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(("op", "states", "attributes"), OPTIMISERS)
def test_optimisers_agree_with_the_reference(op, states, attributes, count):
    model, feeds = optimiser_model(op, states, attributes, np.array(count))
    assert_same(run_cpu(model, feeds), [y.astype("f") for y in run_reference(model, feeds)])


def test_the_update_count_must_be_one_number():
    with pytest.raises(epkit.Error, match="reshape"):
        run_cpu(*optimiser_model(*OPTIMISERS[0], np.array([1, 2, 3])))


def test_a_state_cannot_grow_by_broadcasting():
    model, feeds = optimiser_model(*OPTIMISERS[0], np.array(1))
    with pytest.raises(epkit.Error, match="reshape"):
        run_cpu(model, feeds | {"x6": normal(2, 1)})
