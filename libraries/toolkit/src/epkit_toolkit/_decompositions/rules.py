"""The table of rules, and how a node's inputs and attributes reach one."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from epkit.sdk import DataType, Graph, Node
from epkit_graph.ops import microsoft
from epkit_graph.ops.operands import moved_attributes, operands
from epkit_toolkit._decompositions.builder import Builder, Declined, Tensor, present, require

Results: TypeAlias = Tensor | Sequence[Tensor | None]
"""A tensor for each output. A node that has an output beyond them is not rewritten."""

_Function = TypeVar("_Function", bound=Callable[..., Results])


class Rule(NamedTuple):
    function: Callable[..., Results]
    signature: inspect.Signature
    since: int
    widens: bool

    def apply(self, node: Node) -> Graph:
        """Raises `Declined` for a node with anything that the function does not name."""
        require(node.version >= self.since)
        builder = Builder(node)
        inputs = [value and Tensor(builder, value) for value in operands(node)]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if self.widens:
            inputs = [tensor and tensor.widened() for tensor in inputs]
        try:
            call = self.signature.bind(builder, *inputs, **self._attributes(node))
        except TypeError:
            raise Declined from None
        results = self.function(*call.args, **call.kwargs)
        results = [results] if isinstance(results, Tensor) else results
        require(not any(node.outputs[len(results) :]))
        wanted = zip(node.outputs, results, strict=False)
        return builder.finish([_as(value.dtype, present(each)) for value, each in wanted if value])

    def _attributes(self, node: Node) -> dict[str, Any]:
        """Less exporters' notes, and the features that are turned off and not the function's."""
        schema, given = microsoft.schema_of(node), microsoft.attributes_of(node)
        features = schema.features if schema else {}
        off = {name for name, value in features.items() if given[name] == value}
        skipped = off.difference(self.signature.parameters).union(moved_attributes(node))
        return {
            re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower(): value
            for name, value in given.items()
            if name not in skipped and not name.startswith("_")
        }


RULES: dict[str, Rule] = {}
"""By `Node.op`. Importing a family's module adds its rules."""


def rewrites(*ops: str, since: int = 1, widens: bool = True) -> Callable[[_Function], _Function]:
    """Make a function the rule of these operators.

    It gets the builder, the node's `operands` by position, and its attributes by keyword, in snake
    case. Its results are cast to the types of the node's outputs.

    Args:
        widens: Float16 and bfloat16 inputs come as float32, so that the result is rounded once.
    """

    def register(function: _Function) -> _Function:
        rule = Rule(function, inspect.signature(function), since, widens)
        RULES.update(dict.fromkeys(ops, rule))
        return function

    return register


def _as(dtype: DataType | None, result: Tensor) -> Tensor:
    if dtype is None:
        raise Declined
    return result.cast(dtype)
