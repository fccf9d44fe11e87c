"""Lowering operators between DequantizeLinear and QuantizeLinear to steps that stay in integers."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import Array, DataType, Graph, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._quantized import (
    BYTES,
    INTEGER_CODES,
    Coded,
    dequantize,
    dequantized_constant,
    integer_conv,
    integer_matmul,
    map_bytes,
    quantized_add,
)
from epkit_cpu._registry import lower
from epkit_toolkit import Quantized, QuantizedGroup, find_quantized_groups

# Up to this many products of two differences of bytes, a sum fits in int32.
_MAX_DEPTH = 2**31 // 255**2
_LOW_BIT_TYPES = {DataType.INT2: 2, DataType.UINT2: 2, DataType.INT4: 4, DataType.UINT4: 4}
_LOW_BIT_TYPES |= dict.fromkeys(BYTES, 8)


class _Rule(NamedTuple):
    accepts: Callable[[QuantizedGroup], bool]
    lower: Callable[[Builder, QuantizedGroup], None]


def fusable_groups(graph: Graph) -> Iterator[QuantizedGroup]:
    """Only those whose real numbers are float32, which halves have been widened to."""
    for group in find_quantized_groups(graph):
        result = group.operator.output()
        if result and result.dtype is DataType.FLOAT and _rule_for(group):
            yield group


def lower_group(builder: Builder, group: QuantizedGroup) -> None:
    # Errors name a step's first node.
    builder.nodes = tuple(dict.fromkeys((group.operator.name, *builder.nodes)))
    if rule := _rule_for(group):
        rule.lower(builder, group)


def _rule_for(group: QuantizedGroup) -> _Rule | None:
    return next((rule for rule in _RULES.get(group.operator.op, ()) if rule.accepts(group)), None)


def _contents(value: Value | None) -> Array:
    return np.zeros((), np.int32) if value is None else np.asarray(value.constant)


def _is_plain(tensor: Quantized | None, axis: int | None = None) -> bool:
    """Whether it is bytes with ordinary scales: a single one, or else one for each along `axis`."""
    if tensor is None or tensor.codes.dtype not in BYTES or tensor.axis not in (None, axis):
        return False
    if tensor.block_size or tensor.scale.dtype is not DataType.FLOAT:
        return False
    scale = _contents(tensor.scale)
    in_float = tensor.node.attributes.get("precision", 0) in (0, DataType.FLOAT)
    return in_float and bool(np.all((scale > 1e-15) & (scale < 1e15)))


def _coded(tensor: Quantized | None) -> Coded:
    assert tensor is not None, "the group's rule has accepted it"
    zero = tensor.zero_point or constant(0, tensor.codes.dtype or DataType.UINT8)
    return Coded(tensor.codes, tensor.scale, zero)


def _result(group: QuantizedGroup) -> Coded:
    return _coded(group.result) if group.result else Coded(group.output)


def _clipping(group: QuantizedGroup) -> dict[str, Any]:
    if group.clip is None:
        return {}
    return {
        "activation": "Clip",
        "activation_alpha": group.clip[0],
        "activation_beta": group.clip[1],
    }


def _sizes(value: Value) -> tuple[int, ...]:
    """The shape of a constant."""
    return tuple(size for size in value.shape or () if isinstance(size, int))


def _output_axis(group: QuantizedGroup) -> int:
    """The axis of a product's weights along which its output channels lie."""
    return 0 if group.operator.op == "Conv" or group.operator.attributes.get("transB") else 1


def _bias_source(group: QuantizedGroup) -> Value | None:
    bias = group.inputs[2] if len(group.inputs) > 2 else None
    return bias.codes if bias else group.operator.input(2)


def _accepts_product(group: QuantizedGroup) -> bool:
    x, weights = (*group.inputs, None)[:2]
    axis, node = _output_axis(group), group.operator
    if not (
        x and weights and _is_plain(x) and _is_plain(weights, axis) and weights.codes.is_constant
    ):
        return False
    shape = _sizes(weights.codes)
    if not (len(shape) >= 3 if node.op == "Conv" else len(shape) == 2) or 0 in shape:
        return False
    if node.op == "Gemm":
        factors = node.attributes["alpha"], node.attributes["beta"]
        if factors != (1, 1) or node.attributes["transA"] or x.codes.rank != 2:
            return False
    if bias := _bias_source(group):
        usable = bias.is_constant and bias.dtype in (DataType.FLOAT, *INTEGER_CODES)
        if not usable or bias.shape != (shape[axis],):
            return False
    fits = math.prod(shape) // shape[axis] <= _MAX_DEPTH
    return fits and (group.result is None or _is_plain(group.result))


def _lower_product(builder: Builder, group: QuantizedGroup) -> None:
    x, weights, node = _coded(group.inputs[0]), _coded(group.inputs[1]), group.operator
    bias = node.input(2)
    if bias and (coded := group.inputs[2]):
        bias = _as_floats(coded)
    if node.op == "Conv":
        integer_conv(
            builder, x, weights, _result(group), bias, {**node.attributes, **_clipping(group)}
        )
        return
    if _output_axis(group) == 0:
        weights = weights._replace(codes=Value.of("", _contents(weights.codes).T.copy()))
    integer_matmul(builder, x, weights, _result(group), bias, **_clipping(group))


def _accepts_low_bit(group: QuantizedGroup) -> bool:
    """Floats times a constant matrix that is quantized in blocks of its rows."""
    if len(group.inputs) != 2 or (weights := group.inputs[1]) is None:
        return False
    size = weights.block_size
    return (
        weights.codes.is_constant
        and weights.codes.dtype in _LOW_BIT_TYPES
        and weights.scale.dtype is DataType.FLOAT
        and (weights.codes.rank, weights.axis) == (2, 0)
        and 0 not in _sizes(weights.codes)
        and 16 <= size <= 1024
        and size.bit_count() == 1
    )


def _lower_low_bit(builder: Builder, group: QuantizedGroup) -> None:
    weights, node = group.inputs[1], group.operator
    assert weights is not None, "the group's rule has accepted it"
    dtype = weights.codes.dtype or DataType.UINT8
    bits, (depth, columns) = _LOW_BIT_TYPES[dtype], _sizes(weights.codes)
    usual_zero = 1 << (bits - 1)
    shift = usual_zero if str(dtype).startswith("int") else 0
    fields = _contents(weights.codes).astype(np.int8).view(np.uint8) + np.uint8(shift)
    fields = np.pad(fields, ((0, -depth % weights.block_size), (0, 0)))
    packed = fields[:: 8 // bits].copy()
    for index in range(1, 8 // bits):
        packed |= fields[index :: 8 // bits] << (index * bits)
    scale = _contents(weights.scale)
    zeros = np.broadcast_to(_contents(weights.zero_point).astype(np.float32) + shift, scale.shape)
    product = kernels.LowBitMatMul(
        required(node, 0),
        constant(packed.T, DataType.UINT8),
        scales=constant(scale.T, DataType.FLOAT),
        zeros=None if np.all(zeros == usual_zero) else constant(zeros.T, DataType.FLOAT),
        K=depth,
        N=columns,
        bits=bits,
        block_size=weights.block_size,
    )
    with _in_place_of_operator(builder, group):
        builder.emit(product, node.outputs)


@contextlib.contextmanager
def _in_place_of_operator(builder: Builder, group: QuantizedGroup) -> Iterator[None]:
    """Lowers the group's other nodes as usual. Steps that nothing reads are dropped later."""
    position = group.nodes.index(group.operator)
    for node in group.nodes[:position]:
        lower(builder, node)
    yield
    for node in group.nodes[position + 1 :]:
        lower(builder, node)


def _is_weight(tensor: Quantized | None) -> bool:
    return tensor is not None and tensor.codes.is_constant and tensor.codes.dtype in INTEGER_CODES


def _as_floats(tensor: Quantized) -> Value:
    parts = Coded(tensor.codes, tensor.scale, tensor.zero_point)
    return dequantized_constant(parts, tensor.axis or 0, tensor.block_size)


def _accepts_weights(group: QuantizedGroup) -> bool:
    return any(map(_is_weight, group.inputs))


def _lower_with_float_weights(builder: Builder, group: QuantizedGroup) -> None:
    """Dequantized once, weights can be packed like any others."""
    pairs = zip(group.inputs, group.operator.inputs, strict=True)
    inputs = tuple(
        _as_floats(each) if each and _is_weight(each) else value for each, value in pairs
    )
    with _in_place_of_operator(builder, group):
        lower(builder, dataclasses.replace(group.operator, inputs=inputs))


def _accepts_table(group: QuantizedGroup) -> bool:
    return _is_plain(group.inputs[0])


def _lower_table(builder: Builder, group: QuantizedGroup) -> None:
    """Gather the codes, and dequantize only those rows."""
    table, node = _coded(group.inputs[0]), group.operator
    with _in_place_of_operator(builder, group):
        rows = builder.op(kernels.Gather(table.codes, required(node, 1), **node.attributes))
        dequantize(builder, table._replace(codes=rows), node.output())


def _accepts_elementwise(group: QuantizedGroup) -> bool:
    return all(map(_is_plain, (*group.inputs, group.result)))


def _lower_add(builder: Builder, group: QuantizedGroup) -> None:
    a, b = map(_coded, group.inputs)
    quantized_add(builder, a, b, _result(group), **_clipping(group))


def _lower_function(builder: Builder, group: QuantizedGroup) -> None:
    def function(x: Value) -> Value:
        y = temporary(DataType.FLOAT, x.shape)
        lower(builder, dataclasses.replace(group.operator, inputs=(x,), outputs=(y,)))
        return activate(builder, y, "Clip", *group.clip) if group.clip else y

    dtype = group.output.dtype or DataType.UINT8
    map_bytes(builder, _coded(group.inputs[0]), _result(group), dtype, function)


def _accepts_movement(group: QuantizedGroup) -> bool:
    """Whether the operator can move the codes as they are: scales and zero points all agree."""
    moved = group.inputs if group.operator.op == "Concat" else group.inputs[:1]
    if (
        group.clip
        or any(group.inputs[len(moved) :])
        or not all(map(_is_plain, (*moved, group.result)))
    ):
        return False
    meanings = {
        (codes.dtype, _contents(scale).item(), _contents(zero).item())
        for codes, scale, zero in map(_coded, (*moved, group.result))
    }
    return len(meanings) == 1


def _lower_movement(builder: Builder, group: QuantizedGroup) -> None:
    node = group.operator
    pairs = zip(group.inputs, node.inputs, strict=True)
    inputs = tuple(tensor.codes if tensor else value for tensor, value in pairs)
    lower(builder, dataclasses.replace(node, inputs=inputs, outputs=(group.output,)))


_PRODUCT = _Rule(_accepts_product, _lower_product)
_WEIGHTS = _Rule(_accepts_weights, _lower_with_float_weights)
_MOVEMENT = _Rule(_accepts_movement, _lower_movement)
_FUNCTIONS = (
    "Elu",
    "Erf",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Sigmoid",
    "Tanh",
)
_MOVERS = ("Concat", "Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# Per operator, the rules to try in turn.
_RULES: dict[str, tuple[_Rule, ...]] = {
    "Add": (_Rule(_accepts_elementwise, _lower_add), _WEIGHTS),
    "Conv": (_PRODUCT, _WEIGHTS),
    "ConvTranspose": (_WEIGHTS,),
    "Gather": (_MOVEMENT, _Rule(_accepts_table, _lower_table)),
    "Gemm": (_PRODUCT, _WEIGHTS),
    "MatMul": (_PRODUCT, _Rule(_accepts_low_bit, _lower_low_bit), _WEIGHTS),
    **dict.fromkeys(_FUNCTIONS, (_Rule(_accepts_elementwise, _lower_function),)),
    **dict.fromkeys(_MOVERS, (_MOVEMENT,)),
}
