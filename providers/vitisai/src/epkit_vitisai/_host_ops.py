"""The ops that a compiler leaves to the host, around and between the DPU's subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_vitisai._xmodel import Op

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "DPU_ROUND": lambda numbers: np.floor(numbers + 0.5),
    "PY3_ROUND": np.rint,
    "STD_ROUND": lambda numbers: np.trunc(numbers + np.copysign(0.5, numbers)),
}
_DTYPES = {"FLOAT32": np.float32, "XINT8": np.int8}


def quantize(numbers: Array, fix: Mapping[str, Any]) -> Array:
    if (fix["bit_width"], fix["if_signed"]) != (8, True):
        raise ValueError("only signed 8-bit codes are supported")
    rounded = _ROUNDINGS[fix["round_mode"]](np.ldexp(numbers.astype(np.float64), fix["fix_point"]))
    codes: Array = np.clip(rounded, -128, 127).astype(np.int8)
    return codes


def dequantize(codes: Array, fix_point: int) -> Array:
    numbers: Array = np.ldexp(codes.astype(np.float32), -fix_point)
    return numbers


def _constant(op: Op) -> Array:
    dtype = _DTYPES[op.attributes["data_type"].upper()]
    return np.frombuffer(op.attributes["data"], dtype).reshape(op.shape)


def _fix(op: Op, numbers: Array) -> Array:
    return dequantize(quantize(numbers, op.attributes), op.attributes["fix_point"])


HOST_OPS: dict[str, Callable[..., Array]] = {
    "add": lambda op, a, b: a + b,
    "concat": lambda op, *parts: np.concatenate(parts, op.attributes["axis"]),
    "const": _constant,
    "fix": _fix,
    "fix2float": lambda op, codes: dequantize(codes, op.attributes["fix_point"]),
    "float2fix": lambda op, numbers: quantize(numbers, op.attributes),
    "mul": lambda op, a, b: a * b,
    "relu": lambda op, numbers: np.maximum(numbers, 0),
    "reshape": lambda op, source: source.reshape(op.shape),
    "transpose": lambda op, source: source.transpose(op.attributes["order"]),
}
"""Each is called with the op and its inputs, for one item of a batch."""
