"""Where a model rounds its activations, and what it would mean to round them otherwise."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from epkit.sdk import Array, Node, Value

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm")
_DYNAMIC = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_INT8_ACCURACY_LEVEL = 4
_VARIANCE_OF_ROUNDING = 1 / 12


def writes_codes(op: str) -> bool:
    """Whether the operator's first result is rounded to quantization steps."""
    op_type = op.rpartition(".")[2]
    return op_type in _QUANTIZERS or op_type.startswith("QLinear")


def is_code(node: Node, value: Value) -> bool:
    """Whether this result of the node is counted in steps. A computed zero point is, too."""
    return writes_codes(node.op) and value is not node.output(1)


def rounds_input(node: Node) -> bool:
    """Whether the node quantizes its first input, or leaves its provider free to."""
    return node.op_type in _DYNAMIC or node.attributes.get("accuracy_level") == _INT8_ACCURACY_LEVEL


def rounds(node: Node) -> bool:
    return writes_codes(node.op) or rounds_input(node)


def is_dequantization(node: Node) -> bool:
    return node.op_type == "DequantizeLinear"


def is_conversion(node: Node) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")


def steps_of(codes: Array) -> Array:
    """Each code's rank among the values of its type, in which float8 has even steps too."""
    return np.searchsorted(_levels(codes.dtype), codes.astype(np.float32))


def is_unclipped(codes: Array) -> Array:
    steps = steps_of(codes)
    return (steps > 0) & (steps < len(_levels(codes.dtype)) - 1)


def shaken_codes(codes: Array, rng: np.random.Generator) -> Array:
    """The codes, some moved by a step, so that they gain as much error as rounding causes."""
    moves = (rng.random(codes.shape) < _VARIANCE_OF_ROUNDING) & is_unclipped(codes)
    shift = moves * rng.choice((-1, 1), codes.shape)
    shaken = _levels(codes.dtype).take(steps_of(codes) + shift, mode="clip")
    return np.asarray(shaken).astype(codes.dtype)


def shaken_input(node: Node, array: Array, rng: np.random.Generator) -> Array:
    """The input of a node that `rounds_input`, with up to half a step of noise."""
    if not array.size:
        return array
    wide = array.astype(np.float64)
    if node.op_type in _DYNAMIC:
        step = (wide.max(initial=0) - wide.min(initial=0)) / 255
    else:
        length = wide.shape[-1]
        block = node.attributes.get("block_size") or length
        largest = np.maximum.reduceat(np.abs(wide), range(0, length, block), axis=-1)
        step = largest[..., np.arange(length) // block] / 127
    return np.asarray(wide + step * rng.uniform(-0.5, 0.5, wide.shape)).astype(array.dtype)


def shaken_floats(value: Any, rng: np.random.Generator) -> Any:
    """Floats that are off by their last two bits. Whole numbers stay, since they may be counts."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    noise = rng.uniform(-2, 2, value.shape) * np.finfo(value.dtype).eps * (value != np.rint(value))
    return np.asarray(value * (1 + noise)).astype(value.dtype)


@functools.cache
def _levels(dtype: np.dtype[Any]) -> Array:
    """The finite values of a type of at most 16 bits, in order."""
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    wide = values.astype(np.float32)
    return np.unique(wide[np.isfinite(wide)])
