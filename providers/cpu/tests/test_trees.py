"""Tree ensembles: random forests of every kind of node, and damaged ones."""

import operator

import numpy as np
import onnx
import pytest
from cpu_testing import assert_same, check_node, examples, node_model, run_cpu, run_onnxruntime
from hypothesis import given, strategies as st

import epkit

TESTS = {
    "BRANCH_LEQ": operator.le,
    "BRANCH_LT": operator.lt,
    "BRANCH_GTE": operator.ge,
    "BRANCH_GT": operator.gt,
    "BRANCH_EQ": operator.eq,
    "BRANCH_NEQ": operator.ne,
}
# Few values, so that rows often meet a threshold exactly.
VALUES = np.array([-np.inf, -2, -0.0, 0, 1e-40, 0.1, 1, 3, np.inf, np.nan], np.float32)
FEATURES = 4


def rows(count, dtype=np.float32):
    return np.random.default_rng(count).choice(VALUES, (count, FEATURES)).astype(dtype)


def columns(records, names):
    return dict(zip(names, map(list, zip(*records, strict=True)), strict=True))


def listed_forest(seed, prefix, targets_of, low=-1.0, trees=11):
    """The attributes of the older operators. `targets_of(tree)` are those that a tree votes for."""
    rng = np.random.default_rng(seed)
    nodes, votes = [], []
    for tree in range(trees):
        count = 1
        for node in range(60):
            if node == count:
                break
            if count < 40 and rng.random() < 0.7:
                test = str(rng.choice(list(TESTS))), int(rng.integers(FEATURES))
                split, missing = float(rng.choice(VALUES[:-1])), int(rng.integers(2))
                nodes.append((tree, node, *test, split, count, count + 1, missing))
                count += 2
            else:
                nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                votes += [(tree, node, at, rng.uniform(low, 1) / trees) for at in targets_of(tree)]
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    vote_names = [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return columns(nodes, names) | columns(votes, vote_names)


def listed_model(op, x, **options):
    model, feeds = node_model(f"ai.onnx.ml.TreeEnsemble{op}", x, **options)
    next(entry for entry in model.opset_import if entry.domain == "ai.onnx.ml").version = 3
    return model, feeds


def check_listed(op, x, **options):
    model, feeds = listed_model(op, x, **options)
    assert_same(run_cpu(model, feeds), run_onnxruntime(model, feeds))


VOTERS = [lambda tree: [0, 1, 2], lambda tree: [tree % 3], lambda tree: [[0, 2], [1]][tree % 2]]


@examples(25)
@given(
    st.integers(0, 999),
    st.sampled_from(VOTERS),
    st.sampled_from(["SUM", "AVERAGE", "MIN", "MAX"]),
    st.sampled_from([1, 8, 21, 700]),
    st.sampled_from([np.float32, np.float64]),
)
def test_regressors_agree_with_onnxruntime(seed, voters, aggregate, count, dtype):
    forest = listed_forest(seed, "target", voters)
    options = {"n_targets": 3, "aggregate_function": aggregate, "base_values": [1.0, 2.0, 3.0]}
    check_listed("Regressor", rows(count, dtype), **options, **forest)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_classifiers_agree_with_onnxruntime(transform):
    forest = listed_forest(1, "class", VOTERS[1])
    options = {"classlabels_strings": ["a", "b", "é"], "post_transform": transform}
    check_listed("Classifier", rows(50), outputs=2, **options, **forest)


@pytest.mark.parametrize(
    ("low", "options"),
    [(0.0, {}), (-1.0, {}), (-1.0, {"post_transform": "LOGISTIC", "base_values": [0.1]})],
)
def test_binary_classifiers_have_one_score(low, options):
    forest = listed_forest(2, "class", lambda tree: [0], low)
    check_listed("Classifier", rows(50), outputs=2, classlabels_int64s=[4, 7], **options, **forest)


def test_a_row_gets_the_same_bits_in_any_batch():
    x = rows(19)
    model, _ = listed_model("Regressor", x, n_targets=3, **listed_forest(3, "target", VOTERS[0]))
    [together] = run_cpu(model, {"x0": x})
    np.testing.assert_array_equal(run_cpu(model, {"x0": x[:3]})[0], together[:3])


def tensor(values, dtype):
    return onnx.numpy_helper.from_array(np.array(values, dtype))


def stump(mode, split=0.0, dtype=np.float32, **changes):
    """A TreeEnsemble that gives 1 where its one test holds, else 0."""
    return {
        "nodes_modes": tensor([mode], np.uint8),
        "nodes_splits": tensor([split], dtype),
        "nodes_featureids": [0],
        "nodes_truenodeids": [1],
        "nodes_trueleafs": [1],
        "nodes_falsenodeids": [0],
        "nodes_falseleafs": [1],
        "leaf_targetids": [0, 0],
        "leaf_weights": tensor([0, 1], dtype),
        "tree_roots": [0],
        "n_targets": 1,
    } | changes


def run_stump(x, attributes):
    return run_cpu(*node_model("ai.onnx.ml.TreeEnsemble", x[:, None], **attributes))[0][:, 0]


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("members", [[], [0], [3, -np.inf, 0.1, 3, np.inf, -0.0, 1e-45]])
def test_membership(members, missing):
    sets = tensor([*members, np.nan], np.float32)
    y = run_stump(
        VALUES, stump(6, membership_values=sets, nodes_missing_value_tracks_true=[missing])
    )
    np.testing.assert_array_equal(
        y, np.isin(VALUES, np.float32(members)) | np.isnan(VALUES) & missing
    )


@pytest.mark.parametrize("split", [0.1, -0.1, 1e300, -1e300, 1e-60, np.nan])
@pytest.mark.parametrize("mode", sorted(TESTS))
def test_double_thresholds_are_exact_on_float_rows(mode, split):
    x = np.concatenate([VALUES, -VALUES, np.nextafter(VALUES[5:6], 0, dtype="f")])[:, None]
    tree = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0] * 3}
    tree |= {"nodes_modes": [mode, "LEAF", "LEAF"], "nodes_truenodeids": [1, 0, 0]}
    tree |= {"nodes_falsenodeids": [2, 0, 0], "nodes_values_as_tensor": tensor([split, 0, 0], "d")}
    tree |= {
        "target_treeids": [0],
        "target_nodeids": [1],
        "target_ids": [0],
        "target_weights": [1.0],
    }
    [y] = run_cpu(*listed_model("Regressor", x, n_targets=1, **tree))
    np.testing.assert_array_equal(y, TESTS[mode](x.astype(np.float64), split))


def test_deep_chains_with_shared_branches_are_linear():
    depth = 50_000
    onward, leaf = [*range(1, depth), 1], [0] * (depth - 1) + [1]
    chain = stump(0, nodes_featureids=[0] * depth, nodes_truenodeids=onward, nodes_trueleafs=leaf)
    chain |= {"nodes_falsenodeids": [*onward[:-1], 0], "nodes_falseleafs": leaf}
    chain |= {"nodes_modes": tensor([0] * depth, "B"), "nodes_splits": tensor([0] * depth, "f")}
    assert run_stump(np.float32([-1, 1]), chain).tolist() == [1, 0]


def test_probit_is_the_normal_quantile():
    attributes = stump(0, dtype="d", leaf_weights=tensor([0.975, 1e-6], "d"), post_transform=4)
    assert_same(
        run_stump(np.array([1.0, -1]), attributes),
        np.array([1.959963984540, -4.753424308823]),
        1e-9,
    )


def test_the_newest_operator_agrees_with_onnxruntime():
    check_node("ai.onnx.ml.TreeEnsemble", rows(20, "d"), **stump(2, 0.1, "d"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_trueleafs": [0], "nodes_truenodeids": [0]}, "cycle"),
        ({"nodes_trueleafs": [0]}, "missing node"),
        ({"nodes_truenodeids": [2]}, "missing node"),
        ({"tree_roots": [-1]}, "negative"),
        ({"nodes_featureids": [-1]}, "feature -1"),
        ({"nodes_featureids": [1]}, "at least 2 features"),
        ({"leaf_targetids": [0, 1]}, "target 1 of 1"),
        ({"nodes_modes": tensor([9], np.uint8)}, "mode 9"),
        ({"nodes_modes": tensor([6], np.uint8)}, "no set"),
    ],
)
def test_damaged_trees_are_refused(changes, cause):
    with pytest.raises(epkit.Error, match=cause):
        run_stump(VALUES, stump(0, **changes))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 99, "no node 99"),
        ("nodes_nodeids", 1, "same id"),
        ("nodes_treeids", -5, "negative"),
        ("nodes_modes", "BRANCH", "unknown"),
        ("target_nodeids", 99, "no node 99"),
    ],
)
def test_damaged_listed_trees_are_refused(name, value, cause):
    forest = listed_forest(0, "target", lambda tree: [0])
    assert forest["nodes_modes"][0] != "LEAF"
    forest[name][0] = value
    with pytest.raises(epkit.InvalidModel, match=cause):
        run_cpu(*listed_model("Regressor", rows(1), n_targets=1, **forest))
