"""Models that scikit-learn, LightGBM and XGBoost trained agree with onnxruntime."""

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.datasets import make_classification
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

import epkit
from benchmarks.runtimes import onnxruntime_session
from epkit_tools.conformance import TOLERANCES, mismatch

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, CLASSES = make_classification(300, 8, n_informative=5, n_classes=3, random_state=0)
X = X.astype(np.float32)
TARGETS = {
    "binary": CLASSES % 2,
    "multiclass": CLASSES,
    "named": np.array(["ash", "birch", "cedar"])[CLASSES],
    "number": X[:, 0] * X[:, 1] + CLASSES,
}
UNSEEN = np.random.default_rng(0).standard_normal((50, 8), dtype=np.float32) * 2

PIPELINES = {
    "logistic": ("named", [preprocessing.StandardScaler(), linear_model.LogisticRegression()]),
    "ridge": ("number", [preprocessing.PolynomialFeatures(), linear_model.Ridge()]),
    "svc": ("multiclass", [preprocessing.MinMaxScaler(), svm.SVC()]),
    "sgd": ("binary", [preprocessing.Normalizer(), linear_model.SGDClassifier()]),
    "svr": ("number", [preprocessing.RobustScaler(), svm.SVR(kernel="poly")]),
    "tree": ("named", [preprocessing.Binarizer(), tree.DecisionTreeClassifier(max_depth=3)]),
    "forest": (
        "multiclass",
        [decomposition.PCA(5), ensemble.RandomForestClassifier(20, max_depth=4)],
    ),
    "extra_trees": ("number", [ensemble.ExtraTreesRegressor(20)]),
    "boosting": ("binary", [ensemble.GradientBoostingClassifier(n_estimators=20)]),
    "adaboost": ("multiclass", [ensemble.AdaBoostClassifier(n_estimators=10)]),
    "isolation": ("binary", [ensemble.IsolationForest(n_estimators=5)]),
    "bayes": ("multiclass", [naive_bayes.GaussianNB()]),
    "neighbours": ("binary", [neighbors.KNeighborsClassifier(3)]),
    "perceptron": ("multiclass", [neural_network.MLPClassifier((16,), max_iter=50)]),
    "k_means": ("binary", [cluster.KMeans(4)]),
}


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)


def assert_agrees(model, feeds):
    model = model.SerializeToString()
    with epkit.InferenceSession(model, providers=["cpu"], strict=True) as session:
        actual = session.run(None, feeds)
    assert (
        mismatch(actual, onnxruntime_session(model).run(None, feeds), TOLERANCES["model"]) is None
    )


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name):
    target, steps = PIPELINES[name]
    pipeline = make_pipeline(*steps).fit(X, TARGETS[target])
    model = skl2onnx.to_onnx(pipeline, X[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agrees(model, {"X": UNSEEN})


def test_table_with_categories_and_gaps():
    table = pd.DataFrame({"age": X[:, 0], "fare": X[:, 1], "kind": TARGETS["named"]})
    table.loc[::7, "age"] = np.nan
    numbers = make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, ["age", "fare"]), (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["kind"])
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(table, CLASSES % 2)
    types = skl2onnx.common.data_types
    inputs = [(name, types.FloatTensorType([None, 1])) for name in ("age", "fare")]
    model = skl2onnx.to_onnx(
        pipeline, initial_types=[*inputs, ("kind", types.StringTensorType([None, 1]))]
    )
    feeds = {name: table[name].to_numpy()[:20, None].copy() for name in table}
    feeds["kind"][3] = "never seen"
    assert_agrees(model, feeds)


def test_text():
    texts = np.array(["the cat sat down", "dogs bark at the cat", "rain fell all day", "a dry day"])
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(vectorizer, naive_bayes.MultinomialNB()).fit(texts, [0, 0, 1, 1])
    inputs = [("X", skl2onnx.common.data_types.StringTensorType([None, 1]))]
    options = {TfidfVectorizer: {"locale": "C"}}
    model = skl2onnx.to_onnx(pipeline, initial_types=inputs, options=options)
    assert_agrees(model, {"X": np.array([["The cat fell"], ["dry rain all day"]], dtype=object)})


def test_dictionaries():
    rows = [{"a": 1.0, "b": 2.0}, {"b": 3.0, "c": 1.0}, {"a": 4.0}]
    pipeline = make_pipeline(DictVectorizer(), linear_model.Ridge()).fit(rows, [1, 2, 3])
    types = skl2onnx.common.data_types
    inputs = [("X", types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1])))]
    assert_agrees(skl2onnx.to_onnx(pipeline, initial_types=inputs), {"X": {"a": 2.0, "c": 5.0}})


def with_gaps(rows):
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.1, np.nan, rows)


@pytest.mark.parametrize("target", ["binary", "multiclass", "number"])
def test_lightgbm(target):
    kind = lightgbm.LGBMRegressor if target == "number" else lightgbm.LGBMClassifier
    booster = kind(n_estimators=20, n_jobs=1, verbose=-1).fit(with_gaps(X), TARGETS[target])
    model = onnxmltools.convert_lightgbm(booster, initial_types=[("X", FloatTensorType([None, 8]))])
    assert_agrees(model, {"X": with_gaps(UNSEEN)})


@pytest.mark.parametrize("target", ["binary", "multiclass", "number"])
def test_xgboost(target):
    kind = xgboost.XGBRegressor if target == "number" else xgboost.XGBClassifier
    booster = kind(n_estimators=20, n_jobs=1).fit(with_gaps(X), TARGETS[target])
    model = onnxmltools.convert_xgboost(booster, initial_types=[("X", FloatTensorType([None, 8]))])
    assert_agrees(model, {"X": with_gaps(UNSEEN)})
