"""The three tree ensemble operators, converted to the one form that the native kernel takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from epkit.sdk import Array, DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, required
from epkit_cpu._lowering.ml.scoring import class_labels, emit_label, emit_scores, paired, rows_of
from epkit_cpu._registry import lowers

# In the order in which TreeEnsemble numbers them.
_TESTS = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LEAF = -1
_CODES = {name: code for code, name in enumerate(_TESTS)} | {"LEAF": _LEAF}


def _column(node: Node, name: str, dtype: type[Any], length: int | None = None) -> Array:
    """An attribute, in its list or its tensor form, as a vector."""
    given = node.attributes.get(f"{name}_as_tensor", node.attributes.get(name, ()))
    if not isinstance(given, np.ndarray):
        column: Array = np.fromiter(given, dtype, len(given))
    elif np.can_cast(given.dtype, dtype, "same_kind"):
        column = given.astype(dtype).reshape(-1)
    else:
        raise InvalidModel(f"{name} cannot be of type {given.dtype}", node=node.name)
    if length is not None and column.size != length:
        raise InvalidModel(f"{name} has {column.size} entries, not {length}", node=node.name)
    return column


def _missing_is_true(node: Node, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    given = node.attributes.get(name)
    return _column(node, name, np.int64, count) if given else np.zeros(count, np.int64)


class _Directory:
    """Finds the nodes of the older operators, which are named by a tree's id and their own."""

    def __init__(self, node: Node, trees: Array, ids: Array) -> None:
        self._node = node
        keys = self._keys(trees, ids)
        self._order = np.argsort(keys, kind="stable")
        self._sorted = keys[self._order]
        if (self._sorted[1:] == self._sorted[:-1]).any():
            raise InvalidModel("two nodes of a tree have the same id", node=node.name)

    def _keys(self, trees: Array, ids: Array) -> Array:
        if ((trees | ids) >> 31).any():
            raise InvalidModel("a tree or node id is negative or huge", node=self._node.name)
        keys: Array = trees << 31 | ids
        return keys

    def find(self, trees: Array, ids: Array) -> Array:
        keys = self._keys(trees, ids)
        places = np.searchsorted(self._sorted, keys)
        missing = np.append(self._sorted, -1)[places] != keys
        if missing.any():
            cause = f"tree {trees[missing][0]} has no node {ids[missing][0]}"
            raise InvalidModel(cause, node=self._node.name)
        return self._order[places]


def _read_listed_trees(node: Node, prefix: str) -> dict[str, Any]:
    """The older form, which lists leaves among the nodes, and their votes under `prefix`."""
    try:
        tests = np.array(
            [_CODES[mode] for mode in node.attributes.get("nodes_modes", ())], np.int64
        )
    except KeyError as error:
        raise InvalidModel(f"the node mode {error} is unknown", node=node.name) from None
    trees, ids, features, if_true, if_false = (
        _column(node, f"nodes_{name}", np.int64, tests.size)
        for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    )
    directory = _Directory(node, trees, ids)
    branches = tests != _LEAF
    numbers = np.where(branches, np.cumsum(branches) - 1, -np.cumsum(~branches))
    children = [directory.find(trees[branches], side[branches]) for side in (if_true, if_false)]

    # A tree's root is the first of its nodes that has no parent.
    orphans = np.ones(tests.size, bool)
    orphans[np.concatenate(children)] = False
    _, first = np.unique(trees[orphans], return_index=True)
    if first.size != len(set(trees.tolist())):
        raise InvalidModel("a tree has a cycle", node=node.name)

    targets = _column(node, f"{prefix}_ids", np.int64)
    voters = directory.find(
        _column(node, f"{prefix}_treeids", np.int64, targets.size),
        _column(node, f"{prefix}_nodeids", np.int64, targets.size),
    )
    counted = ~branches[voters]  # Old converters also gave weights to branches.
    return {
        "tests": tests[branches],
        "features": features[branches],
        "splits": _column(node, "nodes_values", np.float64, tests.size)[branches],
        "if_true": numbers[children[0]],
        "if_false": numbers[children[1]],
        "missing_is_true": _missing_is_true(node, tests.size)[branches],
        "members": np.zeros(0),
        "roots": numbers[orphans][first],
        "leaves": int((~branches).sum()),
        "vote_leaves": ~numbers[voters[counted]],
        "vote_targets": targets[counted],
        "vote_weights": _column(node, f"{prefix}_weights", np.float64, targets.size)[counted],
        "base": _column(node, "base_values", np.float64).tolist(),
    }


def _raw_scores(builder: Builder, node: Node, trees: dict[str, Any], dtype: DataType) -> Value:
    single = required(node, 0).dtype is DataType.FLOAT
    rows = rows_of(builder, node, DataType.FLOAT if single else DataType.DOUBLE)
    kind = kernels.Forest if single else kernels.ForestOfDoubles
    return builder.cast(builder.op(kind(rows, **trees)), dtype)


@lowers("ai.onnx.ml.TreeEnsembleRegressor")
def _regressor(builder: Builder, node: Node) -> None:
    trees = _read_listed_trees(node, "target")
    trees["targets"] = node.attributes.get("n_targets", 1)
    trees["aggregate"] = node.attributes["aggregate_function"]
    scores = _raw_scores(builder, node, trees, DataType.FLOAT)
    emit_scores(builder, scores, node.attributes["post_transform"], node.output())


@lowers("ai.onnx.ml.TreeEnsembleClassifier")
def _classifier(builder: Builder, node: Node) -> None:
    trees = _read_listed_trees(node, "class")
    transform = node.attributes["post_transform"]
    classes, voted = len(class_labels(node)), set(trees["vote_targets"].tolist())
    if classes <= 2 and voted in ({0}, {classes - 1}):
        # Converters give a binary model one score, the second class's, whichever id it is under.
        base = trees["base"][min(voted) :][:1] or trees["base"]
        trees |= {"targets": 1, "base": base, "vote_targets": np.zeros_like(trees["vote_targets"])}
        is_probability = transform in ("NONE", "PROBIT") and trees["vote_weights"].min() >= 0
        scores = _raw_scores(builder, node, trees, DataType.FLOAT)
        scores = paired(builder, scores, total=float(is_probability))
    else:
        base = trees["base"] * classes if len(trees["base"]) == 1 else trees["base"]
        trees |= {"targets": classes, "base": base}
        scores = _raw_scores(builder, node, trees, DataType.FLOAT)
    emit_label(builder, node, scores)
    emit_scores(builder, scores, transform, node.output(1))


def _named(node: Node, attribute: str, names: tuple[str, ...]) -> str:
    code: int = node.attributes[attribute]
    if not 0 <= code < len(names):
        raise InvalidModel(f"{attribute} cannot be {code}", node=node.name)
    return names[code]


@lowers("ai.onnx.ml.TreeEnsemble")
def _ensemble(builder: Builder, node: Node) -> None:
    tests = _column(node, "nodes_modes", np.int64)
    targets = _column(node, "leaf_targetids", np.int64)

    def references(name: str, length: int | None = None) -> Array:
        ids = _column(node, name, np.int64, length)
        if (ids < 0).any():
            raise InvalidModel(f"{name} has a negative entry", node=node.name)
        return ids

    def children(side: str) -> Array:
        ids = references(f"nodes_{side}nodeids", tests.size)
        return np.where(_column(node, f"nodes_{side}leafs", np.int64, tests.size), ~ids, ids)

    trees = {
        "tests": tests,
        "features": _column(node, "nodes_featureids", np.int64, tests.size),
        "splits": _column(node, "nodes_splits", np.float64, tests.size),
        "if_true": children("true"),
        "if_false": children("false"),
        "missing_is_true": _missing_is_true(node, tests.size),
        "members": _column(node, "membership_values", np.float64),
        "roots": references("tree_roots"),
        "leaves": targets.size,
        "vote_leaves": np.arange(targets.size),
        "vote_targets": targets,
        "vote_weights": _column(node, "leaf_weights", np.float64, targets.size),
        "targets": node.attributes.get("n_targets", 1),
        "aggregate": _named(node, "aggregate_function", _AGGREGATES),
    }
    scores = _raw_scores(builder, node, trees, required(node, 0).dtype or DataType.FLOAT)
    emit_scores(builder, scores, _named(node, "post_transform", _TRANSFORMS), node.output())
