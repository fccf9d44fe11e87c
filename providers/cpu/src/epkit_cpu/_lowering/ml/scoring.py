"""What the models of ai.onnx.ml share: rows of features in, labels and scores out."""

from __future__ import annotations

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required


def rows_of(builder: Builder, node: Node, dtype: DataType = DataType.FLOAT) -> Value:
    """The node's input as a matrix."""
    x = builder.cast(required(node, 0), dtype)
    return x if x.rank == 2 else builder.op(kernels.AsRows(x), shape=(None, None))


def class_labels(node: Node) -> tuple[int, ...] | tuple[str, ...]:
    names = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
    given = [tuple(node.attributes[name]) for name in names if node.attributes.get(name)]
    if len(given) != 1:
        raise InvalidModel("exactly one list of class labels must be given", node=node.name)
    return given[0]


def label_tensor(labels: tuple[int, ...] | tuple[str, ...]) -> Value:
    return constant(labels, DataType.STRING if isinstance(labels[0], str) else DataType.INT64)


def emit_label(builder: Builder, node: Node, scores: Value) -> None:
    """Output 0: the class with the best score."""
    labels = class_labels(node)
    if len(labels) == 1:  # The model says whether a row is of that class or not.
        labels = ("", labels[0]) if isinstance(labels[0], str) else (0, labels[0])
    builder.emit(kernels.BestLabel(scores, label_tensor(labels)), [node.output(0)])


def emit_scores(builder: Builder, scores: Value, transform: str, into: Value | None) -> None:
    if transform == "NONE":
        builder.op(kernels.AsRows(scores), into=into)
    else:
        builder.op(kernels.TransformScores(scores, post_transform=transform), into=into)


def paired(builder: Builder, scores: Value, total: float = 0.0) -> Value:
    """Both classes' scores, which add up to `total`, from the second's."""
    return builder.op(kernels.PairScores(scores, total=total))
