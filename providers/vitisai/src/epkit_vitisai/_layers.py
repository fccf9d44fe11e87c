"""A layer: what a DPU computes in one step, from 8-bit codes to 8-bit codes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epkit.sdk import DataType, Node, Value
from epkit_toolkit import scalar, unknown_features

QUANTIZE_ADVICE = "quantize the model with AMD Quark's XINT8 preset"


class Unsupported(Exception):
    """The message is the reason for a refusal."""


class ShapeUnknown(Exception):
    """The layer can be judged only when core asks again, with concrete shapes."""


@dataclass(frozen=True)
class Fixed:
    """The two sides of a (De)QuantizeLinear: `real = (codes - offset) / 2^fix_point`."""

    node: Node
    codes: Value
    real: Value
    fix_point: int
    offset: int

    @staticmethod
    def of(node: Node) -> Fixed:
        if reason := unknown_features(node):
            raise Unsupported(reason)
        source, result = node.input(0), node.output()
        assert source is not None
        assert result is not None
        codes, real = (result, source) if node.op_type == "QuantizeLinear" else (source, result)
        scale = scalar(node.input(1))
        zero_point = scalar(node.input(2)) if node.input(2) else 0
        if scale is None or zero_point is None:
            raise Unsupported(f"a DPU needs one constant scale per tensor; {QUANTIZE_ADVICE}")
        mantissa, exponent = math.frexp(scale)
        if mantissa != 0.5:
            raise Unsupported(f"a DPU needs scales that are powers of two; {QUANTIZE_ADVICE}")
        if (codes.dtype, zero_point) not in ((DataType.INT8, 0), (DataType.UINT8, 128)):
            raise Unsupported(
                f"a DPU needs int8 with zero point 0, or uint8 with 128; {QUANTIZE_ADVICE}"
            )
        if real.dtype is not DataType.FLOAT:
            raise Unsupported("only float32 tensors can be quantized for a DPU")
        if abs(1 - exponent) > 32:
            raise Unsupported("a scale lies outside 2^-32 to 2^32")
        return Fixed(node, codes, real, 1 - exponent, int(zero_point))


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One XIR op in the quantized form, with its activation.

    Attributes:
        nodes: The operator and what follows it, up to the QuantizeLinear.
        attributes: As XIR has them: widths come before heights, and channels are the last axis.
    """

    type: str
    operator: Node
    nodes: tuple[Node, ...]
    inputs: tuple[Fixed, ...]
    output: Fixed
    weights: Fixed | None = None
    bias: Fixed | None = None
    activation: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)


def item_shape(value: Value) -> tuple[int, ...]:
    """The shape for a batch of one, which is what a DPU's model is written for."""
    if value.shape is None:
        raise ShapeUnknown
    sizes = [size for size in value.shape[1:] if isinstance(size, int)]
    if len(sizes) < len(value.shape) - 1:
        raise ShapeUnknown
    return (1, *sizes)


def channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """How a DPU holds a tensor of this shape. Only images, which have four axes, differ."""
    return (shape[0], shape[2], shape[3], shape[1]) if len(shape) == 4 else shape
