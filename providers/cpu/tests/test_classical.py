"""The linear models, support vector machines, encoders and maps of ai.onnx.ml."""

import numpy as np
import pytest
from cpu_testing import (
    assert_same,
    check_node,
    node_model,
    normal,
    run_cpu,
    run_node,
    run_onnxruntime,
)
from onnx import TensorProto, helper

import epkit

ML = "ai.onnx.ml."
X = normal(9, 4)
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]
WORDS = np.array([["a", "é"], ["?", "a"]], object)


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC"])
@pytest.mark.parametrize("x", [X, X[0], X.astype(np.float64), (3 * X).astype(np.int64)])
def test_linear_classifier(x, transform):
    model = {"coefficients": numbers(12), "intercepts": numbers(3), "post_transform": transform}
    check_node(ML + "LinearClassifier", x, outputs=2, classlabels_strings=["a", "b", "c"], **model)


def test_a_binary_linear_classifier_may_have_one_score():
    model = {"coefficients": numbers(4), "intercepts": [0.1], "post_transform": "LOGISTIC"}
    labels, scores = run_node(
        ML + "LinearClassifier", X, outputs=2, classlabels_ints=[3, 5], **model
    )
    chance = 1 / (1 + np.exp(-(X @ normal(4) + np.float32(0.1))))
    assert_same([labels, scores], [np.where(chance > 0.5, 5, 3), np.stack([1 - chance, chance], 1)])


def test_linear_regressor():
    check_node(ML + "LinearRegressor", X, coefficients=numbers(8), intercepts=[1.0, 2.0], targets=2)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("kernel", KERNELS)
def test_support_vector_classifier(kernel, classes, calibrated):
    counts = [3, 2, 4, 1][:classes]
    pairs = classes * (classes - 1) // 2
    model = {"vectors_per_class": counts, "support_vectors": numbers(4 * sum(counts))}
    model |= {"coefficients": numbers((classes - 1) * sum(counts), 1), "rho": numbers(pairs)}
    model |= {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    if calibrated:
        model |= {"prob_a": numbers(pairs, 2), "prob_b": numbers(pairs, 3)}
    labels = list(range(10, 10 + classes))
    check_node(ML + "SVMClassifier", X, outputs=2, classlabels_ints=labels, tolerance=1e-4, **model)


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", [*KERNELS, None])
def test_support_vector_regressor(kernel, one_class):
    model = {"coefficients": numbers(4), "rho": [0.2], "kernel_params": [0.3, 0.5, 4.0]}
    if kernel:
        model |= {"kernel_type": kernel, "n_supports": 4, "support_vectors": numbers(16)}
    check_node(ML + "SVMRegressor", X, one_class=one_class, **model)


WITH_GAPS = np.where(X > 0.5, np.float32(np.nan), X)
INTEGERS = np.array([[1, 5], [7, 1]])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Scaler", [X], {"offset": numbers(4), "scale": numbers(4, 1)}),
        ("Scaler", [INTEGERS], {"offset": [0.5], "scale": [3.0]}),
        ("Binarizer", [X], {"threshold": 0.25}),
        (
            "Imputer",
            [WITH_GAPS],
            {"imputed_value_floats": numbers(4), "replaced_value_float": np.nan},
        ),
        ("Imputer", [INTEGERS], {"imputed_value_int64s": [9], "replaced_value_int64": 1}),
        ("Normalizer", [np.vstack([X, 0 * X])], {"norm": "MAX"}),
        ("Normalizer", [INTEGERS], {"norm": "L1"}),
        ("Normalizer", [X[0]], {"norm": "L2"}),
        ("ArrayFeatureExtractor", [X[0], np.array([[3], [0]])], {}),
        ("ArrayFeatureExtractor", [WORDS, np.array(1)], {}),
        ("FeatureVectorizer", [X, X, X], {"inputdimensions": [2, 6, 4]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a"]}),
        ("OneHotEncoder", [INTEGERS.astype("f")], {"cats_int64s": [5, 1, 2]}),
        ("CategoryMapper", [WORDS], {"cats_strings": ["é", "a"], "cats_int64s": [4, 6]}),
        ("CategoryMapper", [INTEGERS], {"cats_strings": ["é", "a"], "cats_int64s": [1, 7]}),
        ("LabelEncoder", [WORDS], {"keys_strings": ["a"], "values_floats": [2.5]}),
        (
            "LabelEncoder",
            [np.float32([np.nan, -0.0, 2])],
            {"keys_floats": [0.0, np.nan], "values_strings": ["zero", "gap"]},
        ),
    ],
)
def test_feature_operators_agree_with_onnxruntime(op, inputs, attributes):
    check_node(ML + op, *inputs, **attributes)


@pytest.mark.parametrize("x", [X[:, :2].copy(), X[0, :2], X[:0, :2]])
@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [3, 1]}, {"classlabels_strings": ["é", "a"]}]
)
def test_zip_map_gives_a_list_of_dicts(labels, x):
    model, feeds = node_model(ML + "ZipMap", x, **labels)
    [maps] = run_cpu(model, feeds)
    assert [maps] == run_onnxruntime(model, feeds)
    assert all(type(score) is float for row in maps for score in row.values())


@pytest.mark.parametrize(
    ("op", "key", "given", "attributes"),
    [
        ("DictVectorizer", "STRING", {"b": 2.0, "?": 1.0}, {"string_vocabulary": ["a", "b"]}),
        ("DictVectorizer", "INT64", {7: 2.0, 3: 1.5}, {"int64_vocabulary": [3, 5, 7]}),
        ("CastMap", "INT64", {7: 2.0, 3: 1.5}, {"cast_to": "TO_INT64"}),
        ("CastMap", "INT64", {1: 2.0, 9: 1.5}, {"map_form": "SPARSE", "max_map": 4}),
        (
            "CastMap",
            "INT64",
            {1: 2.5},
            {"cast_to": "TO_STRING", "map_form": "SPARSE", "max_map": 2},
        ),
    ],
)
def test_maps_become_rows(op, key, given, attributes):
    model, _ = node_model(ML + op, X, **attributes)
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(
        helper.make_map_type_proto(getattr(TensorProto, key), values)
    )
    assert_same(run_cpu(model, {"x0": given}), run_onnxruntime(model, {"x0": given}))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("LinearRegressor", [X], {"coefficients": numbers(7), "targets": 2}, "do not make 2"),
        ("LinearRegressor", [X], {"coefficients": numbers(5)}, "multiply"),
        ("ArrayFeatureExtractor", [X, np.array([4])], {}, "out of range"),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["a"], "zeros": 0}, "not a known category"),
        ("CategoryMapper", [WORDS], {"cats_strings": ["a"], "cats_int64s": [1, 2]}, "keys|cats"),
        ("ZipMap", [X], {"classlabels_int64s": [1, 2]}, "rows of 2 scores"),
    ],
)
def test_bad_input_names_its_cause(op, inputs, attributes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_node(ML + op, *inputs, **attributes)
