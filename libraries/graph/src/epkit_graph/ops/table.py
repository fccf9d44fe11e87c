"""The rules of all the operator families in one table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops import (
    attention,
    convolution,
    elementwise,
    generate,
    indexing,
    matmul,
    movement,
    normalization,
    pooling,
    reduce,
    sampling,
    signal,
    unofficial,
)
from epkit_graph.ops.rule import Rule, Rules

_RULES: Rules = {
    **attention.RULES,
    **convolution.RULES,
    **elementwise.RULES,
    **generate.RULES,
    **indexing.RULES,
    **matmul.RULES,
    **movement.RULES,
    **normalization.RULES,
    **pooling.RULES,
    **reduce.RULES,
    **sampling.RULES,
    **signal.RULES,
    **unofficial.RULES,
}
_NO_RULE = Rule()


def rule_of(node: Node) -> Rule:
    """The rule of the node's operator, which is empty if onnx's inference is all there is."""
    return _RULES.get(node.op, _NO_RULE)


def is_shape_arithmetic(node: Node) -> bool:
    """Whether `compute_shape_arithmetic` knows the operator."""
    return rule_of(node).compute is not None


def reads_only_a_shape(node: Node) -> bool:
    """Whether it is Shape or Size, which need none of their input's elements."""
    return node.op in ("Shape", "Size")


def compute_shape_arithmetic(node: Node, inputs: Sequence[Array | None]) -> Array:
    """The node's one output, from the contents of its `operands`. It may be a view of an input.

    This is for providers that keep the arithmetic on shapes off their device. Raises `InvalidInput`
    if the inputs do not fit the operator or each other.
    """
    compute = rule_of(node).compute
    if compute is None:
        raise KeyError(node.op)
    try:
        with np.errstate(all="ignore"):
            return np.asarray(compute(node, *inputs))
    except InvalidInput:
        raise
    except (ValueError, IndexError) as error:
        raise InvalidInput(str(error)) from None
