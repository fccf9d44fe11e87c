"""Infers the outputs of one standard operator through onnx, and caches the answers.

Layers repeat, so the cache key mentions no particular value: unknown sizes are numbered in order of
appearance.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from epkit_graph.errors import InvalidModel
from epkit_graph.infer.rules import set_shapes
from epkit_graph.ir.graph import Node
from epkit_graph.ir.limits import MAX_ELEMENTS, MAX_RANK
from epkit_graph.ir.protos import (
    element_type,
    read_type,
    write_attribute,
    write_tensor,
    write_type,
)
from epkit_graph.ir.types import Array, DataType, Shape, TensorType, ValueType, without_shapes
from epkit_graph.load.tensors import contents
from epkit_graph.ops.facts import Fact, Inputs, Size
from epkit_graph.ops.schemas import Operator
from epkit_graph.ops.table import rule_of
from epkit_graph.support.interruptions import reraise_interruption

_MAX_DATA_ELEMENTS = 1024
_MAX_REMEMBERED_ITEMS = 256
_DIVISORS = frozenset({"blocksize", "dilations", "group", "kernel_shape", "num_outputs", "strides"})


class _Frozen(NamedTuple):
    """An array that can be part of a key."""

    dtype: DataType
    shape: tuple[int, ...]
    data: bytes | tuple[str, ...]

    @staticmethod
    def of(array: Array) -> _Frozen:
        data = tuple(array.flat) if array.dtype == object else array.tobytes()
        return _Frozen(DataType.of(array.dtype), array.shape, data)

    def thaw(self) -> Array:
        if isinstance(self.data, tuple):
            return np.array(self.data, object).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype.numpy).reshape(self.shape)


_Input = tuple[ValueType | None, Shape | None, _Frozen | None]
_Answer = tuple[tuple[ValueType | None, Shape | None], ...]


def infer_outputs(operator: Operator, node: Node, inputs: Inputs) -> list[Fact]:
    """One fact for each output. Raises `InvalidModel` for wrong types, never for wrong shapes.

    A node whose shapes do not fit may lie in a branch that is never taken, and onnx rejects some
    things that runtimes accept, so that is left to whoever runs the node.
    """
    sizes: dict[Size, str] = {}
    rule = rule_of(node)
    # For ai.onnx.ml, runtimes give other shapes than onnx infers.
    types_only = node.domain == "ai.onnx.ml" or bool(rule.shape or rule.shapes)
    question: list[_Input | None] = []
    for index, fact in enumerate(inputs):
        if fact is None:
            question.append(None)
        elif types_only or fact.dims is None:
            question.append((fact.kind, None, None))
        else:
            shape = [
                dim if isinstance(dim, int) else sizes.setdefault(dim, str(len(sizes)))
                for dim in fact.dims
            ]
            # Contents that decide no shape would only make the cache miss.
            data = _data(fact) if index in rule.shaping_inputs else None
            question.append((fact.kind, tuple(shape), data))

    stated = _abridged(node.attributes) if node.domain == "ai.onnx.ml" else node.attributes
    attributes, is_brief = attribute_key(stated)
    ask = _ask if is_brief else _ask.__wrapped__
    answer = ask(operator, attributes, tuple(question), tuple(map(bool, node.outputs)))

    by_name: dict[str | None, Size] = {name: size for size, name in sizes.items()}
    outputs = []
    for kind, answered in answer:
        if answered is None or types_only:
            outputs.append(Fact(kind))
        else:
            dims = [d if isinstance(d, int) else by_name.get(d) or Size() for d in answered]
            outputs.append(Fact(kind, tuple(dims)))
    set_shapes(rule, node, inputs, outputs)
    for fact in outputs:
        if fact.dims and not _is_possible(fact.dims):
            fact.dims = None
    return outputs


def attribute_key(attributes: Mapping[str, Any]) -> tuple[tuple[tuple[str, Any], ...], bool]:
    """The attributes in a form that can be hashed, and whether it is small enough to cache."""
    items = []
    is_brief = True
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            is_brief &= value.size <= _MAX_REMEMBERED_ITEMS
            value = _Frozen.of(value)
        elif isinstance(value, tuple):
            is_brief &= len(value) <= _MAX_REMEMBERED_ITEMS
        items.append((name, value))
    return tuple(items), is_brief


def _abridged(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """With long lists cut short. A forest may have millions of rows, but a few give the types."""
    return {
        name: value[:_MAX_REMEMBERED_ITEMS]
        if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
        else value
        for name, value in attributes.items()
    }


def _data(fact: Fact) -> _Frozen | None:
    shape = fact.static_shape
    if fact.constant is None or shape is None or math.prod(shape) > _MAX_DATA_ELEMENTS:
        return None
    return _Frozen.of(contents(fact.constant))


def _is_possible(dims: Sequence[object]) -> bool:
    known = [dim for dim in dims if isinstance(dim, int) and dim]
    return len(dims) <= MAX_RANK and min(known, default=0) >= 0 and math.prod(known) <= MAX_ELEMENTS


@functools.lru_cache(maxsize=8192)
def _ask(
    operator: Operator,
    attribute_items: tuple[tuple[str, Any], ...],
    inputs: tuple[_Input | None, ...],
    outputs: tuple[bool, ...],
) -> _Answer:
    kinds = [each and each[0] for each in inputs]
    operator.check_types(kinds)
    attributes = {
        name: value.thaw() if isinstance(value, _Frozen) else value
        for name, value in attribute_items
    }
    if operator.name in ("Cast", "BitCast") and isinstance(attributes["to"], int):
        return ((TensorType(element_type(attributes["to"])), _cast_shape(inputs[0])),)

    types: list[ValueType | None] = [None] * len(outputs)
    if all(each is None or each[0] is not None for each in inputs):
        shapes = [each and each[1] for each in inputs]
        data = {i: each[2].thaw() for i, each in enumerate(inputs) if each and each[2]}
        shaped = [
            TensorType(kind.dtype, shape) if isinstance(kind, TensorType) else kind
            for kind, shape in zip(kinds, shapes, strict=True)
        ]
        found = None
        if _is_safe_for_onnx(attributes, shapes, data):
            found = _through_onnx(operator, attributes, shaped, data, outputs)
        if found is None:
            found = _through_onnx(operator, attributes, kinds, {}, outputs)
            found = found and [without_shapes(each) for each in found]
        types = found or types

    answer = []
    for index, value_type in enumerate(types):
        kind = without_shapes(value_type) or operator.implied_type(index, kinds)
        answer.append((kind, value_type.shape if isinstance(value_type, TensorType) else None))
    return tuple(answer)


def _is_safe_for_onnx(
    attributes: Mapping[str, Any], shapes: Sequence[Shape | None], data: Mapping[int, Array]
) -> bool:
    """Whether onnx can be given the shapes. Its C++ does not check for overflow or zeros."""
    numbers = [number for array in data.values() for number in array.ravel().tolist()]
    for name, value in attributes.items():
        items = [v for v in (value if isinstance(value, tuple) else [value]) if isinstance(v, int)]
        if name in _DIVISORS and min(items, default=1) < 1:
            return False
        numbers += items
    if not all(abs(number) < 2**31 for number in numbers):
        return False
    return all(_is_possible(shape) for shape in shapes if shape)


def _cast_shape(source: _Input | None) -> Shape | None:
    return source[1] if source else None


def _through_onnx(
    operator: Operator,
    attributes: Mapping[str, Any],
    inputs: Sequence[ValueType | None],
    data: Mapping[int, Array],
    outputs: Sequence[bool],
) -> list[ValueType | None] | None:
    node = onnx.NodeProto(
        op_type=operator.name,
        domain=operator.schema.domain,
        input=[f"i{index}" if each else "" for index, each in enumerate(inputs)],
        output=[f"o{index}" if present else "" for index, present in enumerate(outputs)],
        attribute=[
            write_attribute(name, value, operator.attribute_kinds[name])
            for name, value in attributes.items()
        ],
    )
    types = {f"i{index}": write_type(each) for index, each in enumerate(inputs) if each}
    tensors = {f"i{index}": write_tensor(f"i{index}", array) for index, array in data.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(operator.schema, node, types, tensors)
    except Exception:  # Whatever C++ threw: InferenceError, ValidationError, IndexError and more.
        reraise_interruption()
        return None
    try:
        return [read_type(found[name]) if name in found else None for name in node.output]
    except InvalidModel:
        return None
