"""The form in which each operator family states what its operators mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Entries,
    Inputs,
    dims_of,
    entries_of,
    unknown_dims,
)

_MAX_ELEMENTS = 1 << 24


class Rule(NamedTuple):
    """What epkit knows about an operator beyond onnx's schema and inference.

    The functions get the operator's `operands`, so they are the same for every opset. One that
    raises `InvalidInput` during inference leaves the shape unknown, and the run reports the error.

    Attributes:
        shape: The shape of all the outputs. It replaces onnx's inference, which is weaker or wrong.
        shapes: The same, for outputs whose shapes differ.
        fallback_shape: The shape of the outputs for which onnx infers none.
        shaping_inputs: The inputs whose contents onnx needs to infer the shapes.
        entries: The elements of a short integer result, from inputs that are partly known. It also
            gets the length of the result.
        compute: The result, from the node and the contents of its operands. Only the operators that
            models use to compute shapes have it.
    """

    shape: Callable[[Node, Inputs], Dims | None] | None = None
    shapes: Callable[[Node, Inputs], Sequence[Dims]] | None = None
    fallback_shape: Callable[[Node, Inputs], Dims | None] | None = None
    shaping_inputs: tuple[int, ...] = ()
    entries: Callable[[Node, Inputs, int], Entries | None] | None = None
    compute: Callable[..., Any] | None = None


Rules: TypeAlias = Mapping[str, Rule]
"""By `Node.op`."""


def like_first(node: Node, inputs: Inputs) -> Dims | None:
    return dims_of(inputs)


def same_rank(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    return source and unknown_dims(len(source))


def same_entries(node: Node, inputs: Inputs, length: int) -> Entries | None:
    return entries_of(inputs[0])


def bounded(shape: Sequence[int]) -> Sequence[int]:
    """The shape of a tensor that `compute` is about to create, checked against a size limit."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise InvalidInput(f"shape arithmetic cannot make a tensor of shape {tuple(shape)}")
    return shape
