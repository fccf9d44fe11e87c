"""A model's own arithmetic on shapes, which the host does while it traces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epkit.sdk import Array, Node
from epkit_cuda._tracing.symbols import varies
from epkit_cuda._tracing.tensors import Tensor, are_sizes
from epkit_toolkit import compute_shape_arithmetic

# numpy computes these on Python objects too: on all operands, or on the first alone.
_ON_ALL = frozenset(
    {"Add", "Concat", "Max", "Min", "Mul", "Sub", "Where"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
)
_ON_FIRST = frozenset(
    {"Expand", "Flatten", "Gather", "Identity", "ReduceProd", "Reshape", "Slice"}
    | {"Squeeze", "Transpose", "Unsqueeze"}
)


def compute_known(node: Node, inputs: Sequence[Tensor | None]) -> Tensor:
    """The result for these very inputs. Any symbol among them is fixed."""
    return Tensor.of(compute_shape_arithmetic(node, _known(inputs)))


def compute_for_any_sizes(node: Node, inputs: Sequence[Tensor | None]) -> Tensor | None:
    """The result, or `None` if it cannot be had without fixing a symbol."""
    given = [each for each in inputs if each]
    if any(varies((*each.shape, *each.strides, each.offset)) for each in given):
        return None
    if not any(map(_has_symbols, given)):
        return compute_known(node, inputs)
    if node.op in _ON_FIRST and not any(map(_has_symbols, given[1:])):
        others = _known(inputs[1:])
        result: Array | None = compute_shape_arithmetic(node, [given[0].entries, *others])
    else:
        result = _on_objects(node, [np.asarray(each.entries, object) for each in given])
    (output,) = node.writes()
    assert output.dtype is not None
    if result is None or not (result.dtype == bool or are_sizes(result, output.dtype)):
        return None  # A Python integer does not wrap around, as the node's type would.
    return Tensor.of(result, output.dtype)


def _known(inputs: Sequence[Tensor | None]) -> list[Array | None]:
    return [each.known if each else None for each in inputs]


def _has_symbols(tensor: Tensor) -> bool:
    entries = tensor.entries
    return entries is not None and entries.dtype.hasobject and varies(entries.flat)


def _on_objects(node: Node, operands: Sequence[Array]) -> Array | None:
    if node.op in _ON_ALL and (len(operands) <= 2 or node.op not in ("Max", "Min")):
        return compute_shape_arithmetic(node, operands)
    if node.op in ("Cast", "CastLike"):
        return operands[0]
    if node.op == "Neg":
        return np.asarray(-operands[0])
    # Python rounds a quotient as ONNX does only if it is not negative.
    if node.op in ("Div", "Mod") and np.all(operands[0] >= 0) and np.all(operands[1] > 0):
        return np.asarray((np.floor_divide if node.op == "Div" else np.mod)(*operands))
    return None
