"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from cpu_testing import assert_same, check_node, examples, normal, run_node
from hypothesis import given, strategies as st

import epkit

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
DIRECTIONS = ["forward", "reverse", "bidirectional"]


def operands(op, steps, batch, size, hidden, directions):
    width = GATES[op] * hidden
    inputs = [
        normal(steps, batch, size),
        normal(directions, width, size, seed=1) / np.float32(size**0.5),
        normal(directions, width, hidden, seed=2) / np.float32(hidden**0.5),
        normal(directions, 2 * width),
        np.random.default_rng(steps).integers(0, steps + 1, batch).astype(np.int32),
        normal(directions, batch, hidden, seed=3),
    ]
    if op == "LSTM":
        inputs += [normal(directions, batch, hidden, seed=4), normal(directions, 3 * hidden)]
    return inputs


def outputs_of(op):
    return 3 if op == "LSTM" else 2


@examples(100)
@given(st.data(), st.sampled_from(sorted(GATES)), st.sampled_from(DIRECTIONS))
def test_layers_agree_with_onnxruntime(data, op, direction):
    steps, batch, size, hidden = (data.draw(st.integers(1, most)) for most in (5, 4, 9, 19))
    inputs = operands(op, steps, batch, size, hidden, 2 if direction == "bidirectional" else 1)
    inputs[4] = np.maximum(inputs[4], 1)
    inputs[3:] = [data.draw(st.sampled_from([None, array])) for array in inputs[3:]]
    attributes = {"hidden_size": hidden, "direction": direction}
    if op != "RNN":
        name = "input_forget" if op == "LSTM" else "linear_before_reset"
        attributes[name] = data.draw(st.integers(0, 1))
    if data.draw(st.booleans()):
        attributes["clip"] = 0.75
    constant = data.draw(st.sampled_from([(), (1,), (1, 2, 3)]))
    check_node(op, *inputs, outputs=outputs_of(op), constant=constant, **attributes)


@pytest.mark.parametrize(
    ("names", "alphas", "betas"),
    [
        (["HardSigmoid", "Softsign", "Elu"], [0.3, 0.7], [0.4]),
        (["Sigmoid", "ScaledTanh", "LeakyRelu"], [0.5, 0.1], [1.5]),
        (["Softplus", "Affine", "Relu"], [0.2], [0.1]),
        (["Sigmoid", "ThresholdedRelu", "Tanh"], [0.3], [0.0]),
    ],
)
def test_activations_take_their_parameters_in_turn(names, alphas, betas):
    inputs = operands("LSTM", 3, 2, 4, 5, 1)[:4]
    attributes = {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    check_node("LSTM", *inputs, outputs=3, hidden_size=5, tolerance=1e-4, **attributes)


@pytest.mark.parametrize("op", sorted(GATES))
@pytest.mark.parametrize(("batch", "hidden"), [(1, 64), (9, 160)])
def test_long_and_wide_layers_run_on_threads(op, batch, hidden):
    inputs = operands(op, 70, batch, 24, hidden, 2)[:4]
    attributes = {"hidden_size": hidden, "direction": "bidirectional"}
    check_node(op, *inputs, outputs=outputs_of(op), constant=(1, 2), tolerance=1e-4, **attributes)


@pytest.mark.parametrize("op", sorted(GATES))
def test_batch_first_layout_and_doubles_give_the_same(op):
    inputs = operands(op, 4, 3, 5, 6, 2)
    options = {"outputs": outputs_of(op), "hidden_size": 6, "direction": "bidirectional"}
    y, *states = run_node(op, *inputs, **options)
    moved = [
        (x.swapaxes(0, 1) if i in (0, 5, 6) else x).astype(np.int32 if i == 4 else np.float64)
        for i, x in enumerate(inputs)
    ]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_same(run_node(op, *moved, layout=1, **options), [x.astype("d") for x in expected])


@pytest.mark.parametrize("constant", [(), (1, 2, 8, 9, 10, 11)])
@pytest.mark.parametrize(("steps", "batch", "size", "hidden"), [(3, 2, 5, 3), (110, 1, 40, 24)])
@pytest.mark.parametrize(("dtype", "per_output"), [(np.int8, True), (np.uint8, False)])
def test_quantized_lstm(dtype, per_output, steps, batch, size, hidden, constant):
    inputs = operands("LSTM", steps, batch, size, hidden, 2)
    inputs[4], zero = None, 0 if dtype is np.int8 else 70
    shape = (2, 4 * hidden) if per_output else (2,)
    for index in (1, 2):
        # Small enough that onnxruntime's 16-bit sums do not saturate.
        levels = np.clip(inputs[index].swapaxes(1, 2) * 50, -63, 63).round()
        inputs[index] = (levels + zero).astype(dtype, order="C")
        inputs += [0.02 + normal(*shape, seed=index) / 500, np.full(shape, zero, dtype)]
    options = {"hidden_size": hidden, "direction": "bidirectional", "constant": constant}
    # One activation that rounds the other way moves a gate by a step times a weight.
    tolerance = 1e-5 if steps == 3 else 1e-2
    check_node(
        "com.microsoft.DynamicQuantizeLSTM", *inputs, outputs=3, tolerance=tolerance, **options
    )


def test_an_empty_sequence_ends_in_zeros():
    inputs = operands("LSTM", 3, 2, 4, 5, 1)
    inputs[4] = np.array([0, 2], np.int32)
    check_node("LSTM", *inputs, outputs=3, hidden_size=5)


@pytest.mark.parametrize(
    ("index", "replacement", "cause"),
    [
        (0, normal(3, 2, 7), "4 features"),
        (1, normal(1, 19, 4), "do not fit"),
        (3, normal(1, 20), "bias"),
        (4, np.array([1, 4], np.int32), "sequence length 4"),
        (5, normal(1, 3, 5), "initial hidden state"),
        (7, normal(1, 5), "peepholes"),
    ],
)
def test_bad_input_names_its_cause(index, replacement, cause):
    inputs = operands("LSTM", 3, 2, 4, 5, 1)
    inputs[index] = replacement
    with pytest.raises(epkit.InvalidInput, match=cause):
        run_node("LSTM", *inputs, hidden_size=5)
