"""A generated graph, with the feeds of its examples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from epkit.sdk import Array

EXAMPLES = 2
"""Each graph is fed this often: first with ordinary values, then perhaps with extreme ones."""

Size: TypeAlias = int | tuple[int, ...]
"""A symbolic size is a tuple, with its value in each example."""
Shape: TypeAlias = tuple[Size, ...]
DType: TypeAlias = np.dtype[Any]

FLOAT, HALF = np.dtype(np.float32), np.dtype(np.float16)


def size_in(example: int, size: Size) -> int:
    return size if isinstance(size, int) else size[example]


def least(size: Size) -> int:
    return size if isinstance(size, int) else min(size)


def size_of(sizes: Sequence[int]) -> Size:
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`meant` is the exact number that a constant was rounded from, such as sqrt(0.5)."""

    name: str
    dtype: DType
    shape: Shape
    constant: Array | None = None
    meant: float | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in (FLOAT, HALF)

    def size(self, axis: int) -> int:
        """The size of an axis that is known not to be symbolic."""
        size = self.shape[axis]
        assert isinstance(size, int)
        return size


class Node(NamedTuple):
    """An operator and what it is given. `dtypes` are those of its outputs."""

    op: str
    opset: int
    inputs: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    dtypes: Sequence[DType]


@dataclass
class Graph:
    """`nodes` has each node with its outputs, in an order in which they can run.

    The model declares the ranks of its inputs and outputs. With `declares_sizes`, it also declares
    the sizes of its inputs.
    """

    opset: int
    declares_sizes: bool
    feeds: dict[Tensor, Sequence[Array]] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)
    nodes: list[tuple[Node, Sequence[Tensor]]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def drop_unread_inputs(self) -> None:
        read = {tensor for node, _ in self.nodes for tensor in node.inputs}
        self.feeds = {tensor: values for tensor, values in self.feeds.items() if tensor in read}
        self.constants = [tensor for tensor in self.constants if tensor in read]

    def to_onnx(self, name: str) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=10, opset_import=[helper.make_opsetid("", self.opset)])
        model.graph.name = name
        for node, outputs in self.nodes:
            proto = model.graph.node.add(op_type=node.op, name=f"to_{outputs[0].name}")
            proto.input.extend(tensor.name if tensor else "" for tensor in node.inputs)
            proto.output.extend(tensor.name for tensor in outputs)
            proto.attribute.extend(helper.make_attribute(*pair) for pair in node.attributes.items())
        model.graph.input.extend(_declared(tensor, self.declares_sizes) for tensor in self.feeds)
        model.graph.output.extend(_declared(tensor, False) for tensor in self.outputs)
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(tensor.constant), tensor.name)
            for tensor in self.constants
        )
        return model


def _declared(tensor: Tensor, with_sizes: bool) -> onnx.ValueInfoProto:
    sizes = [_dimension(size) if with_sizes else None for size in tensor.shape]
    element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, element, sizes)


def _dimension(size: Size) -> int | str:
    """Symbolic sizes share a name if they are equal in every example."""
    return size if isinstance(size, int) else "n" + "_".join(map(str, size))
