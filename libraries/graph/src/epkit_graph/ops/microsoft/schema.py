"""The form of a com.microsoft operator's schema, and helpers for its output types."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType, Dim, Shape, TensorType, ValueType

Types: TypeAlias = Sequence[ValueType | None]


class Kind(enum.Enum):
    """The type of an attribute, named as in ONNX. The value describes it in an error."""

    INT = "an integer"
    FLOAT = "a float"
    STRING = "a string"
    INTS = "a list of integers"
    FLOATS = "a list of floats"
    STRINGS = "a list of strings"

    def fits(self, value: object) -> bool:
        if isinstance(value, tuple):
            return self in _ITEM_TYPES and all(type(item) is _ITEM_TYPES[self] for item in value)
        return _SCALAR_KINDS.get(type(value)) is self


_SCALAR_KINDS: Mapping[type, Kind] = {int: Kind.INT, float: Kind.FLOAT, str: Kind.STRING}
_ITEM_TYPES = {Kind.INTS: int, Kind.FLOATS: float, Kind.STRINGS: str}


class Schema(NamedTuple):
    """One operator.

    Attributes:
        inputs: Their names. `?` marks an optional one, and `...` a last one that may be repeated.
        outputs: Gives the types of all the outputs that the operator can have.
        attributes: Those that a provider must implement if it takes the operator. Each has its
            default, or else its `Kind`.
        required: The attributes that a node must have.
        features: The attributes that a provider need not implement, each with the value that turns
            it off. Put an attribute here when onnxruntime adds one, and no provider will ignore it.
    """

    inputs: str
    outputs: Callable[[Node], Types]
    attributes: Mapping[str, Any] = MappingProxyType({})
    required: tuple[str, ...] = ()
    features: Mapping[str, Any] = MappingProxyType({})

    @property
    def input_names(self) -> list[str]:
        return self.inputs.split()

    @property
    def is_variadic(self) -> bool:
        return self.inputs.endswith("...")

    @property
    def defaults(self) -> dict[str, Any]:
        stated = {**self.attributes, **self.features}
        return {name: each for name, each in stated.items() if not isinstance(each, Kind)}

    @property
    def kinds(self) -> dict[str, Kind]:
        return {
            name: each if isinstance(each, Kind) else _SCALAR_KINDS[type(each)]
            for name, each in {**self.attributes, **self.features}.items()
        }

    def check(self, node: Node) -> None:
        """Raises `InvalidModel` for a node that no provider could run."""
        for index, name in enumerate(self.input_names):
            if not name.endswith("?") and node.input(index) is None:
                raise InvalidModel(f"{node.op} needs input {index} ({name.rstrip('.')})")
        for name, kind in self.kinds.items():
            if name in node.attributes and not kind.fits(node.attributes[name]):
                raise InvalidModel(f"the attribute {name!r} is not {kind.value}")
        if len(node.outputs) > (most := len(self.outputs(node))):
            raise InvalidModel(f"{node.op} has at most {most} outputs, not {len(node.outputs)}")
        for name in self.required:
            if name not in node.attributes:
                raise InvalidModel(f"the attribute {name!r} is missing")


WINDOW: Mapping[str, Any] = {
    "auto_pad": "NOTSET",
    "dilations": Kind.INTS,
    "kernel_shape": Kind.INTS,
    "pads": Kind.INTS,
    "strides": Kind.INTS,
}
"""The attributes that convolutions and pools share."""

RECURRENCE: Mapping[str, Any] = {
    "activation_alpha": Kind.FLOATS,
    "activation_beta": Kind.FLOATS,
    "activations": Kind.STRINGS,
    "clip": Kind.FLOAT,
    "direction": "forward",
    "hidden_size": Kind.INT,
    "input_forget": 0,
}
"""The attributes of an LSTM."""


def dtype_of(node: Node, index: int) -> DataType | None:
    value = node.input(index)
    return value.dtype if value else None


def real_type_of(node: Node, index: int) -> DataType | None:
    """The type of a scale or a bias that decides the type of the result."""
    dtype = dtype_of(node, index)
    if dtype not in (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16, None):
        cause = f"input {index} of {node.op} must be float, float16 or bfloat16, not {dtype}"
        raise InvalidModel(cause)
    return dtype


def shape_of(node: Node, index: int) -> Shape | None:
    value = node.input(index)
    return value.shape if value else None


def size_of(node: Node, index: int, axis: int) -> Dim:
    """The size of an input along an axis. It is unknown if the input has no such axis."""
    shape = shape_of(node, index) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def tensor(dtype: DataType | None, shape: Shape | None = None) -> TensorType | None:
    return None if dtype is None else TensorType(dtype, shape)


def like_input(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), shape_of(node, 0))]


def product_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """The shape of a matrix product. Only its rank is given, unless `b` is a plain matrix."""
    if not a or not b:
        return None
    if len(b) == 2:
        return (*a[:-1], b[1])
    return (None,) * max(len(a), len(b)) if min(len(a), len(b)) >= 2 else None


def lstm_types(node: Node) -> Types:
    x = shape_of(node, 0)
    steps, batch, _ = x if x and len(x) == 3 else (None, None, None)
    directions = 2 if node.attributes.get("direction") == "bidirectional" else 1
    hidden = node.attributes.get("hidden_size", 0)
    state = (directions, batch, hidden if hidden > 0 else None)
    return [tensor(DataType.FLOAT, shape) for shape in ((steps, *state), state, state)]


def with_rank_of(*inputs: int, typed_like: int = 0) -> Callable[[Node], Types]:
    """One output with the highest rank among `inputs`, and unknown sizes."""

    def types(node: Node) -> Types:
        shapes = [shape_of(node, index) for index in inputs]
        rank = max(len(shape or ()) for shape in shapes)
        return [tensor(dtype_of(node, typed_like), None if None in shapes else (None,) * rank)]

    return types
