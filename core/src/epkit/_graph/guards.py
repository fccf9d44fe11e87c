"""Keeps wild nodes away from onnx's shape inference, which is C++ that trusts its input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from epkit._graph.schemas import Operator
from epkit._graph.types import Array, Shape

_LARGEST = 2**31 - 1
_POSITIVE = frozenset({"strides", "dilations", "kernel_shape", "group", "blocksize", "num_outputs"})


def is_tame(
    operator: Operator,
    attributes: Mapping[str, Any],
    shapes: Sequence[Shape | None],
    data: Mapping[int, Array],
) -> bool:
    """Whether onnx may be shown the shapes and contents of this node's inputs."""
    for name, value in attributes.items():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, int) and (abs(item) > _LARGEST or (item < 1 and name in _POSITIVE)):
                return False
    return all(abs(item) <= _LARGEST for array in data.values() for item in array.ravel().tolist())
