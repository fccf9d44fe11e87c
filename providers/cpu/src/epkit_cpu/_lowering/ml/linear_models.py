"""The linear models and support vector machines of ai.onnx.ml."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, temporary
from epkit_cpu._lowering.ml.scoring import class_labels, emit_label, emit_scores, paired, rows_of
from epkit_cpu._registry import lowers


def _columns(node: Node, name: str, count: int) -> Value:
    """An attribute that lists `count` vectors, as a matrix with a column for each."""
    numbers = node.attributes.get(name, ())
    if count < 1 or not numbers or len(numbers) % count:
        cause = f"the {len(numbers)} numbers of {name} do not make {count} vectors"
        raise InvalidModel(cause, node=node.name)
    return constant(np.reshape(numbers, (count, -1)).T, DataType.FLOAT)


def _affine(builder: Builder, node: Node, x: Value, count: int, offsets: Sequence[float]) -> Value:
    if len(offsets) not in (0, 1, count):
        raise InvalidModel(f"there are {len(offsets)} offsets for {count} scores", node=node.name)
    weights = _columns(node, "coefficients", count)
    scores = builder.op(kernels.MatMul(x, weights), shape=(None, count))
    if not offsets:
        return scores
    bias = constant(np.broadcast_to(offsets, count), DataType.FLOAT)
    return builder.op(kernels.Add(scores, bias), shape=scores.shape)


def _classify(builder: Builder, node: Node, scores: Value, count: int) -> None:
    both = paired(builder, scores) if count == 1 else scores
    emit_label(builder, node, both)
    shown = scores if len(class_labels(node)) == 1 else both
    emit_scores(builder, shown, node.attributes["post_transform"], node.output(1))


@lowers("ai.onnx.ml.LinearRegressor")
def _linear_regressor(builder: Builder, node: Node) -> None:
    offsets = node.attributes.get("intercepts", ())
    scores = _affine(builder, node, rows_of(builder, node), node.attributes["targets"], offsets)
    emit_scores(builder, scores, node.attributes["post_transform"], node.output())


@lowers("ai.onnx.ml.LinearClassifier")
def _linear_classifier(builder: Builder, node: Node) -> None:
    offsets = node.attributes.get("intercepts", ())
    count = len(offsets) or len(class_labels(node))
    _classify(builder, node, _affine(builder, node, rows_of(builder, node), count, offsets), count)


def _kernel_values(builder: Builder, node: Node, vectors: int) -> Value:
    parameters = node.attributes.get("kernel_params") or (0, 0, 0)
    if len(parameters) != 3:
        raise InvalidModel("kernel_params must be gamma, coef0 and degree", node=node.name)
    return builder.op(
        kernels.SupportKernel(
            rows_of(builder, node),
            _columns(node, "support_vectors", vectors),
            kernel_type=node.attributes["kernel_type"],
            gamma=parameters[0],
            offset=parameters[1],
            degree=parameters[2],
        ),
        shape=(None, vectors),
    )


@lowers("ai.onnx.ml.SVMRegressor")
def _svm_regressor(builder: Builder, node: Node) -> None:
    vectors = node.attributes["n_supports"]
    x = _kernel_values(builder, node, vectors) if vectors else rows_of(builder, node)
    scores = _affine(builder, node, x, 1, node.attributes.get("rho", ())[:1])
    if node.attributes["one_class"]:
        zero, one, minus_one = (constant(number, DataType.FLOAT) for number in (0, 1, -1))
        inside = builder.op(kernels.Greater(scores, zero), dtype=DataType.BOOL)
        scores = builder.op(kernels.Where(inside, one, minus_one), dtype=DataType.FLOAT)
    emit_scores(builder, scores, node.attributes["post_transform"], node.output())


@lowers("ai.onnx.ml.SVMClassifier")
def _svm_classifier(builder: Builder, node: Node) -> None:
    given, classes = node.attributes, len(class_labels(node))
    starts = [0, *itertools.accumulate(given.get("vectors_per_class", ()))]
    if not any(starts):
        scores = _affine(builder, node, rows_of(builder, node), classes, given.get("rho", ())[:1])
        _classify(builder, node, scores, classes)
        return
    if len(starts) != classes + 1 or starts != sorted(starts):
        raise InvalidModel("vectors_per_class must have a count for each class", node=node.name)
    scores, votes = temporary(DataType.FLOAT), temporary(DataType.FLOAT)
    builder.emit(
        kernels.PairDecisions(
            _kernel_values(builder, node, starts[-1]),
            starts=starts,
            coefficients=given.get("coefficients", ()),
            rho=given.get("rho", ()),
        ),
        [scores, votes],
    )
    if given.get("prob_a"):
        a, b = given["prob_a"], given.get("prob_b", ())
        scores = builder.op(kernels.PairProbabilities(scores, classes=classes, prob_a=a, prob_b=b))
    elif classes == 2:
        scores = paired(builder, scores)
    emit_label(builder, node, votes)
    emit_scores(builder, scores, given["post_transform"], node.output(1))
