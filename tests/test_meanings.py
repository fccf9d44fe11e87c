"""The edges of what operators mean, on the providers that every installation has."""

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_rewrite,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
    text_model,
)
from onnx import numpy_helper

import epkit
from tests import meanings
from tests.old_opsets import old_models

REFUSED_BY_REFERENCE = (
    *("com.microsoft", "MaxRoiPool", "statistics", "at opset 10", "no window:"),
    *("short axis", "VALID with ceil_mode: AveragePool"),
    *("kernel below stride: ConvTranspose", "kernel below stride: MaxPool"),
)


@pytest.mark.parametrize("case", meanings.CASES, ids=str)
def test_cpu(case):
    meanings.check(case, "cpu", static=True)
    meanings.check(case, "cpu", static=False)


@pytest.mark.parametrize("case", meanings.CASES, ids=str)
def test_reference(case):
    meanings.check(case, "reference", static=True, refused=REFUSED_BY_REFERENCE)


def test_reference_says_when_a_run_has_too_short_an_axis():
    model, feeds = node_model("MaxPool", normal(1, 1, 2), kernel_shape=[3], strides=[3])
    with (
        epkit.InferenceSession(model, providers=["reference"]) as session,
        pytest.raises(epkit.InvalidInput, match="shorter than it"),
    ):
        session.run(None, feeds)


@pytest.mark.parametrize(
    ("op", "attributes", "error", "cause"),
    [
        ("Crop", {"border": [1, 0]}, epkit.InvalidModel, "four widths"),
        ("Crop", {"border": [0] * 4, "scale": [2]}, epkit.InvalidModel, "a height and a width"),
        ("Crop", {"border": [1] * 4, "scale": [2, 4]}, epkit.InvalidInput, "cannot reshape"),
        ("ImageScaler", {"bias": [1.0, 2.0]}, epkit.InvalidInput, "1 channels"),
        ("ScaledTanh", {"beta": 1.0}, epkit.InvalidModel, "needs the attribute 'alpha'"),
        ("Scale", {"scale": "twice"}, epkit.InvalidModel, "must be of type float"),
    ],
)
def test_retired_operators_are_checked(op, attributes, error, cause):
    with pytest.raises(error, match=cause):
        run_node(op, normal(1, 1, 4, 4), opset=8, **attributes)


def test_concat_skips_no_input_that_would_leave_a_gap():
    with pytest.raises(epkit.InvalidInput, match="cannot join"):
        run_node("Concat", normal(1, 3, 0), normal(1, 2, 2), axis=1)


def with_weights(model, **weights):
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def test_what_follows_an_early_layer_norm_knows_its_type():
    graph = """g (float[1,3,8] x) => (float y) {
        normalized = LayerNormalization (x, scale)
        y = com.microsoft.Attention <num_heads = 2> (normalized, w, bias)
    }"""
    model = with_weights(text_model(graph, 14), scale=normal(8), w=normal(8, 24), bias=normal(24))
    model.graph.output[0].ClearField("type")
    check_rewrite(model, {"x": normal(1, 3, 8)})


@pytest.mark.parametrize("factors", ["w_scale, scale", "scale, w_scale"])
@pytest.mark.parametrize("rows", [1, 8])
def test_a_scale_for_each_column_stays_in_the_kernel_in_either_order(factors, rows):
    graph = f"""g (uint8[rows,16] codes, float scale) => (float[rows,8] y) {{
        y = com.microsoft.MatMulIntegerToFloat (codes, w, {factors})
    }}"""
    w = (normal(16, 8) * 20).astype(np.int8)
    model = with_weights(text_model(graph), w=w, w_scale=np.abs(normal(8)))
    codes = (np.abs(normal(rows, 16)) * 30).astype(np.uint8)
    feeds = {"codes": codes, "scale": np.array(0.5, np.float32)}
    assert check_rewrite(model, feeds) == ["IntegerMatMul"]


def test_each_old_version_of_each_operator_agrees_with_onnxruntime():
    """One that onnxruntime does not run may be refused, but must not fail in any other way."""
    listed_differences = ("dilations_same", "zero_variance", "onehot_negative")
    compared = 0
    for name, model, feeds in old_models(per_version=1):
        try:
            expected = run_onnxruntime(model, feeds)
        except Exception:  # Its errors have no other base in common.
            expected = None
        try:
            outputs = run_cpu(model, feeds)
        except (epkit.FallbackError, epkit.UnsupportedModel):
            assert expected is None, name
            continue
        if expected is not None and not any(text in name for text in listed_differences):
            assert_same(outputs, expected, 2e-3)
            compared += 1
    assert compared > 300
