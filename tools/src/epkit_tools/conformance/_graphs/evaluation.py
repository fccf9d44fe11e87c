"""The bounds of a graph's outputs, for a provider that computes to a given standard."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from epkit.sdk import Array, Precision
from epkit_tools.conformance._graphs.arithmetic import Arithmetic
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.graph import HALF, Graph, Node, Tensor
from epkit_tools.conformance._graphs.operators import RULES, Call

# An operation may be off by 8 units in the last place of float32, or by 2 of a narrower type.
_FLOAT32 = Arithmetic(error=2**-20, smallest=2**-126, largest=float(np.finfo(np.float32).max))
_FLOAT16 = Arithmetic(error=2**-9, smallest=2**-24, largest=float(np.finfo(np.float16).max))
_DEVICE_FLOAT16 = replace(_FLOAT16, smallest=2**-14, has_infinities=False, steps=1)
_DECLARED: Mapping[Precision, Arithmetic] = {
    "model": _FLOAT32,
    "tf32": replace(_FLOAT32, error=_FLOAT16.error),
    "float16": _DEVICE_FLOAT16,
    "bfloat16": replace(_FLOAT32, error=2**-6, largest=2.0**127, steps=1),
    "int16": _DEVICE_FLOAT16,
    "int8": replace(_DEVICE_FLOAT16, error=2**-6),
}


class Standard(NamedTuple):
    """The arithmetic of the nodes on float32, and of those on float16."""

    single: Arithmetic
    half: Arithmetic


STRICT = Standard(*[replace(_FLOAT32, keeps_nan=True)] * 2)
"""Stricter than ONNX: float16 stays float32 between nodes, and comparisons propagate NaN."""


def permitted(precisions: Collection[Precision] = ()) -> Standard:
    """What ONNX asks of a provider that has declared `precisions`."""
    declared = [_FLOAT32, *(_DECLARED[precision] for precision in precisions)]
    return Standard(_coarsest(declared), _coarsest([*declared, _FLOAT16]))


def _coarsest(kinds: Collection[Arithmetic]) -> Arithmetic:
    return Arithmetic(
        error=max(kind.error for kind in kinds),
        smallest=max(kind.smallest for kind in kinds),
        largest=min(kind.largest for kind in kinds),
        has_infinities=all(kind.has_infinities for kind in kinds),
        steps=max(kind.steps for kind in kinds),
    )


class Evaluation:
    """The bounds of each tensor for one set of feeds. The graph may still be growing."""

    def __init__(self, standard: Standard) -> None:
        self._standard = standard
        self.bounds: dict[Tensor, Bounds] = {}

    @staticmethod
    def of(graph: Graph, example: int, standard: Standard) -> Evaluation:
        evaluation = Evaluation(standard)
        for tensor, values in graph.feeds.items():
            evaluation.give(tensor, values[example])
        for tensor in graph.constants:
            evaluation.give(tensor, np.asarray(tensor.constant))
        for node, outputs in graph.nodes:
            evaluation.bounds.update(zip(outputs, evaluation.apply(node), strict=True))
        return evaluation

    def give(self, tensor: Tensor, values: Array) -> None:
        """Set the bounds of a feed or a constant.

        They include the exact number that a constant was rounded from, which a fused kernel may
        use. At reduced precision, they also allow for rounding the values.
        """
        bounds, arithmetic = Bounds.exactly(values), self._standard.single
        if tensor.meant is not None and (values != np.float64(tensor.meant)).any():
            bounds = bounds.hull(Bounds.exactly(tensor.meant))
        if tensor.is_float and arithmetic.error > _FLOAT32.error and not bounds.is_small_and_whole:
            bounds = arithmetic.rounded(bounds)
        self.bounds[tensor] = bounds

    def apply(self, node: Node) -> list[Bounds]:
        on_halves = any(tensor and tensor.dtype == HALF for tensor in node.inputs)
        call = Call(node, self._standard.half if on_halves else self._standard.single)
        results = RULES[node.op](call, *(tensor and self.bounds[tensor] for tensor in node.inputs))
        return [results] if isinstance(results, Bounds) else results

    def output(self, tensor: Tensor) -> Bounds:
        """At reduced precision, the conversion to the model's type is an operation too."""
        bounds = self.bounds[tensor]
        if not tensor.is_float:
            return bounds
        if self._standard.single.error > _FLOAT32.error:
            bounds = _FLOAT32.rounded(bounds)
        return bounds.stored_as(tensor.dtype)
