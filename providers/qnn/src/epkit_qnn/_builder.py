"""Building QNN operations, with the layout and the ranks that QNN wants.

Image operators transpose to channels-last and back. The toolkit's `LayoutTracker` cancels those
transposes, and operators that work in any layout ask it which one to use, so none is left between
two convolutions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from epkit.sdk import Array
from epkit_qnn._axes import MAX_RANK, around, merge, runs_of, simplify_transpose
from epkit_qnn._floats import Floats
from epkit_qnn._program import (
    BOOL,
    FLOAT,
    INT,
    Guard,
    Operation,
    Parameter,
    Quantization,
    Sizes,
    Tensor,
    Type,
    Unsupported,
)
from epkit_toolkit import (
    LayoutTracker,
    broadcast_shape,
    channels_first,
    channels_last,
    inverse_order,
    permuted,
)

Operand: TypeAlias = Tensor | float

_KEEP_CODES = frozenset({"Gather", "PoolMax2d", "Reshape", "StridedSlice", "Tile", "Transpose"})
_PREDICATES: dict[str, Callable[..., Any]] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Not": np.logical_not,
    "NotEqual": np.not_equal,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_FOLDERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Multiply": np.multiply,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Select": np.where,
    "Subtract": np.subtract,
    **_PREDICATES,
}


def origin(x: Tensor) -> Tensor:
    """The tensor of which `x` is a rearrangement."""
    while step := x.made_by("Reshape", "Transpose"):
        x = step.inputs[0]
    return x


class Builder:
    """Collects operations. Those whose results nothing reads are dropped later.

    Attributes:
        floats: What HTP computes in. `None` on the CPU backend.
        largest: The largest float that the backend holds.
        on_htp: The backend has narrow floats, and exact saturating int32 arithmetic.
        nodes: The model's nodes that are being lowered.
        quantized_result: While set, the type of the one operation that may compute on codes.
    """

    def __init__(self, floats: Floats | None) -> None:
        self.floats = floats
        self.largest = floats.largest if floats else float(np.finfo(FLOAT).max)
        self.on_htp = floats is not None
        self.operations: list[Operation] = []
        self.guards: list[tuple[Tensor, Guard]] = []
        self.nodes: tuple[str, ...] = ()
        self.quantized_result: tuple[Type, Quantization] | None = None
        self._layouts = LayoutTracker(self._emit_transpose, shortcut=self._simpler_transpose)

    def emit(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        **parameters: Parameter,
    ) -> Sequence[Tensor]:
        if not all(tensor.size for tensor in (*inputs, *outputs)):
            raise Unsupported("QNN cannot handle a tensor with no elements")
        operation = Operation(kind, tuple(inputs), tuple(outputs), parameters, self.nodes)
        for output in outputs:
            output.producer = operation
        self.operations.append(operation)
        return outputs

    def op(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        shape: Iterable[int] | None = None,
        dtype: Type | None = None,
        /,
        **parameters: Parameter,
    ) -> Tensor:
        """An operation with one result, by default of its first input's shape and type."""
        first = inputs[0]
        result = Tensor(first.shape if shape is None else tuple(shape), dtype or first.dtype)
        if kind in _KEEP_CODES:
            result.quantization = first.quantization
        elif any(tensor.quantization for tensor in inputs):
            if self.quantized_result is None or not all(tensor.quantization for tensor in inputs):
                raise Unsupported("it is not a single operation on quantized tensors")
            (result.dtype, result.quantization), self.quantized_result = self.quantized_result, None
        return self.emit(kind, inputs, [result], **parameters)[0]

    def constant(self, contents: Array | float, dtype: Type | None = None) -> Tensor:
        array = np.asarray(contents, dtype)
        return Tensor(array.shape, array.dtype, contents=array)

    def guard(
        self,
        x: Tensor,
        low: float,
        high: float,
        *,
        of_indices: bool = False,
        of_magnitudes: bool = False,
    ) -> Tensor:
        source, guard = origin(x), Guard(low, high, self.nodes[0], of_indices, of_magnitudes)
        if source.contents is None:
            self.guards.append((source, guard))
        elif guard.breach(source.contents) is not None:
            raise Unsupported(f"a constant lies outside {guard}")
        return x

    def reshape(self, x: Tensor, sizes: Iterable[int]) -> Tensor:
        shape = tuple(sizes)
        if math.prod(shape) != x.size:
            raise Unsupported(f"a tensor of shape {list(x.shape)} cannot become {list(shape)}")
        if earlier := x.made_by("Reshape"):
            x = earlier.inputs[0]
        if shape == x.shape:
            return x
        if x.contents is None:
            return self.op("Reshape", [x], shape)
        quantization = x.quantization
        if quantization and quantization.axis is not None:
            wanted = around(x.shape, quantization.axis)
            fitting = [axis for axis in range(len(shape)) if around(shape, axis) == wanted]
            if not fitting:
                raise Unsupported("a reshape splits the axis of a per-channel quantization")
            quantization = replace(quantization, axis=fitting[-1])
        return Tensor(shape, x.dtype, quantization, x.contents.reshape(shape))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        return self._layouts.transpose(x, order)

    def _emit_transpose(self, x: Tensor, order: Sizes) -> Tensor:
        return self.op("Transpose", [x], permuted(x.shape, order), perm=order)

    def _simpler_transpose(self, x: Tensor, order: Sizes) -> Tensor | None:
        """The result as a constant, a reshape or a transpose of lower rank, where that applies."""
        shape = permuted(x.shape, order)
        if x.contents is not None:
            quantization = x.quantization
            if quantization and quantization.axis is not None:
                quantization = replace(quantization, axis=order.index(quantization.axis))
            return Tensor(shape, x.dtype, quantization, x.contents.transpose(order))
        sizes, simpler = simplify_transpose(x.shape, order)
        if len(sizes) <= 1:
            return self.reshape(x, shape)
        if x.rank <= MAX_RANK or order in (channels_first(5), channels_last(5)):
            return None
        merged = self.reshape(x, sizes)
        result = self._emit_transpose(merged, simpler)
        self._layouts.record(result, merged, simpler)
        return self.reshape(result, shape)

    def last(self, x: Tensor) -> Tensor:
        """An image in QNN's layout, with the channels last."""
        return self.transpose(x, channels_last(x.rank))

    def first(self, x: Tensor) -> Tensor:
        """A channels-last image in ONNX's layout."""
        return self.transpose(x, channels_first(x.rank))

    def layout(self, *tensors: Tensor) -> Sizes:
        """The order of axes to work in: channels-last if one of the tensors came from there."""
        rank = max(tensor.rank for tensor in tensors)
        of_full_rank = (tensor for tensor in tensors if tensor.rank == rank)
        return self._layouts.preferred_order(*of_full_rank) or tuple(range(rank))

    def map(self, kind: str, x: Tensor, /, **parameters: Parameter) -> Tensor:
        """An operation on each element of one tensor."""
        return self._broadcast(kind, [x], x.dtype, parameters)

    def elementwise(self, name: str, *operands: Operand) -> Tensor:
        """`ElementWise<name>`, with numpy's broadcasting. Numbers take the last tensor's type."""
        typed = [each for each in operands[name == "Select" :] if isinstance(each, Tensor)]
        dtype = typed[-1].dtype if typed else FLOAT
        tensors = [x if isinstance(x, Tensor) else self.constant(x, dtype) for x in operands]
        if name in _FOLDERS and all(x.contents is not None and not x.quantization for x in tensors):
            with np.errstate(all="ignore"):
                arrays = (
                    np.asarray(x.contents, np.int64 if x.dtype == INT else None) for x in tensors
                )
                folded = np.asarray(_FOLDERS[name](*arrays))
            if folded.dtype == np.int64:
                self.guard(self.constant(folded), -(2**31), 2**31 - 1)
            return self.constant(folded, BOOL if name in _PREDICATES else dtype)
        kind = f"ElementWise{name}"
        return self._broadcast(kind, tensors, BOOL if name in _PREDICATES else dtype, {})

    def _broadcast(
        self, kind: str, tensors: Sequence[Tensor], dtype: Type, parameters: dict[str, Parameter]
    ) -> Tensor:
        order = self.layout(*tensors)
        tensors = [self.transpose(self.with_rank(x, len(order)), order) for x in tensors]
        shape = merged = broadcast_shape(*(x.shape for x in tensors))
        if len(shape) > MAX_RANK:
            wide = [axis for axis, size in enumerate(shape) if size != 1]
            runs = runs_of(wide, lambda axis: tuple(x.shape[axis] == 1 for x in tensors))
            tensors = [self.reshape(x, merge(x.shape, runs)) for x in tensors]
            merged = merge(shape, runs)
        result = self.op(kind, tensors, merged, dtype, **parameters)
        return self.transpose(self.reshape(result, shape), inverse_order(order))

    def add(self, left: Operand, right: Operand) -> Tensor:
        return self.elementwise("Add", left, right)

    def sub(self, left: Operand, right: Operand) -> Tensor:
        return self.elementwise("Subtract", left, right)

    def mul(self, left: Operand, right: Operand) -> Tensor:
        return self.elementwise("Multiply", left, right)

    def div(self, left: Operand, right: Operand) -> Tensor:
        return self.elementwise("Divide", left, right)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.mul(x, factor)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self.elementwise("Minimum", self.elementwise("Maximum", x, low), high)

    def select(self, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
        return self.elementwise("Select", condition, chosen, otherwise)

    def cast(self, x: Tensor, dtype: Type) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.contents is not None:
            with np.errstate(invalid="ignore"):
                return self.constant(x.contents.astype(dtype))
        if dtype == BOOL:  # QNN's own cast makes negative numbers false.
            return self.elementwise("NotEqual", x, 0)
        return self._broadcast("Cast", [x], dtype, {})
