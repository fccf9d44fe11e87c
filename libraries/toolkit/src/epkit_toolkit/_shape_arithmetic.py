"""The arithmetic that models do on shapes, for providers that keep it off their device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epkit.errors import InvalidInput
from epkit.sdk import Array, DataType, Node
from epkit_toolkit._shapes import broadcast_shape, range_length, reshaped, sliced

_MAX_ELEMENTS = 1 << 24
"""Of a tensor that is made out of a few numbers."""


def is_shape_arithmetic(node: Node) -> bool:
    """Whether `compute_shape_arithmetic` knows the operator."""
    return node.op in _RULES


def compute_shape_arithmetic(node: Node, inputs: Sequence[Array | None]) -> Array:
    """The node's one output, from the contents of its `operands`. It may be a view of an input.

    Raises `InvalidInput` if the inputs do not fit the operator or each other.
    """
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_RULES[node.op](node, *inputs))
    except InvalidInput:
        raise
    except (ValueError, IndexError) as error:
        raise InvalidInput(str(error)) from None


def _bounded(shape: Sequence[int]) -> Sequence[int]:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise InvalidInput(f"shape arithmetic cannot make a tensor of shape {tuple(shape)}")
    return shape


def _divide(node: Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(node: Node, data: Array, *bounds: Any) -> Array:
    for axis, indices in enumerate(sliced(data.shape, *bounds)):
        data = data.take(list(indices), axis)
    return data


def _concat(node: Node, *inputs: Array) -> Array:
    axis = node.attributes.get("axis", 1)
    return np.concatenate([part for part in inputs if part.shape[axis]] or inputs[:1], axis)


def _range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    (length,) = _bounded([range_length(start.item(), limit.item(), delta.item())])
    return np.asarray(start.item() + np.arange(length) * delta.item(), start.dtype)


def _constant_of_shape(node: Node, shape: Array) -> Array:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    return np.full(_bounded(shape.ravel().tolist()), value.item(), value.dtype)


def _expand(node: Node, data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, _bounded(broadcast_shape(data.shape, shape.ravel().tolist())))


def _clip(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _product(node: Node, data: Array, axes: Array | None = None) -> Any:
    chosen = () if axes is None else tuple(axes.ravel().tolist())
    everything = not chosen and not node.attributes.get("noop_with_empty_axes")
    keep = bool(node.attributes["keepdims"])
    return np.prod(data, None if everything else chosen, data.dtype, keepdims=keep)


def _reshape(node: Node, data: Array, operand: Array | None = None) -> Array:
    return data.reshape(reshaped(node, data.shape, operand))


def _unary(function: Callable[[Array], Any]) -> Callable[..., Any]:
    return lambda node, x: function(x).astype(x.dtype)


def _folded(function: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    return lambda node, *inputs: functools.reduce(function, inputs)


_RULES: dict[str, Callable[..., Any]] = {
    "Abs": _unary(np.abs),
    "Add": _folded(np.add),
    "And": _folded(np.logical_and),
    "Cast": lambda node, x: x.astype(DataType(node.attributes["to"]).numpy),
    "CastLike": lambda node, x, like: x.astype(like.dtype),
    "Ceil": _unary(np.ceil),
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Div": _divide,
    "Equal": _folded(np.equal),
    "Expand": _expand,
    "Flatten": _reshape,
    "Floor": _unary(np.floor),
    "Gather": lambda node, data, indices: data.take(indices, node.attributes["axis"]),
    "Greater": _folded(np.greater),
    "GreaterOrEqual": _folded(np.greater_equal),
    "Identity": lambda node, x: x,
    "Less": _folded(np.less),
    "LessOrEqual": _folded(np.less_equal),
    "Max": _folded(np.maximum),
    "Min": _folded(np.minimum),
    "Mod": lambda node, a, b: np.fmod(a, b) if node.attributes["fmod"] else np.mod(a, b),
    "Mul": _folded(np.multiply),
    "Neg": _unary(np.negative),
    "Not": _unary(np.logical_not),
    "Or": _folded(np.logical_or),
    "Range": _range,
    "Reciprocal": _unary(np.reciprocal),
    "ReduceProd": _product,
    "Reshape": _reshape,
    "Slice": _slice,
    "Sqrt": _unary(np.sqrt),
    "Squeeze": _reshape,
    "Sub": _folded(np.subtract),
    "Transpose": lambda node, x: x.transpose(node.attributes.get("perm")),
    "Unsqueeze": _reshape,
    "Where": lambda node, condition, a, b: np.where(condition, a, b),
}
