"""Steps that are Python functions. They are kept as data, so that their programs can be saved."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from epkit.sdk import DataType, Node, TensorType, Value

Function: TypeAlias = Callable[..., Sequence[Any]]
"""Takes the inputs and gives the outputs. It raises `ValueError` on bad input."""
Maker: TypeAlias = Callable[[Node], Function]

_MODULES = ("ml.maps", "strings")

makers: dict[str, Maker] = {}
"""For each operator, what makes its function, from a node that has no inputs."""


class PythonStep(NamedTuple):
    op: str
    name: str
    attributes: Mapping[str, Any]
    output_types: Sequence[int | None]

    @staticmethod
    def of(node: Node) -> PythonStep:
        types = [None if value is None else value.dtype for value in node.outputs]
        return PythonStep(node.op, node.name, dict(node.attributes), types)

    def make_function(self) -> Function:
        for module in _MODULES:
            importlib.import_module(f"epkit_cpu._lowering.{module}")
        domain, _, op_type = self.op.rpartition(".")
        outputs = tuple(
            Value("", TensorType(DataType(code)) if code else None) for code in self.output_types
        )
        attributes = {
            name: tuple(each) if isinstance(each, list) else each
            for name, each in self.attributes.items()
        }
        return makers[self.op](Node(self.name, op_type, domain, 0, (), outputs, attributes))
