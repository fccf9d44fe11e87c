"""What lowerings are written with."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from epkit.sdk import Array, DataType, DeviceError, InvalidInput
from epkit_cuda._compiler.kernels import C_TYPES, HALVES, Kernel, full_pack
from epkit_cuda._tracing.codegen import Scatter, generate
from epkit_cuda._tracing.expressions import (
    LOOK_UP,
    Coordinate,
    Elementwise,
    Expression,
    Table,
    parts,
)
from epkit_cuda._tracing.launches import Argument, Launch
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.symbols import MARK, varies
from epkit_cuda._tracing.tensors import (
    Buffer,
    Sizes,
    Tensor,
    count_pieces,
    expect,
    expect_broadcast,
    round_up,
)
from epkit_toolkit import broadcast_shape

Term: TypeAlias = Tensor | Expression | Product
"""A tensor, in memory or still to be computed."""

MAX_ELEMENTS = 2**31 - 2**16
"""Kernels count in 32 bits, and may count a little past the end."""

_MAX_COMPLEXITY = 40  # Keeps an expression's registers and arguments within bounds.
_MAX_LAYOUTS = 8  # Cached layouts of one weight, whose slices may differ with each shape.


def check_size(shape: Sequence[int]) -> None:
    if any(size < 0 for size in shape):
        raise InvalidInput(f"{tuple(shape)} is not a shape")
    if math.prod(shape) > MAX_ELEMENTS:
        raise DeviceError(f"a tensor of shape {tuple(shape)} has over {MAX_ELEMENTS} elements")


def index_error(size: int, node: str) -> InvalidInput:
    return InvalidInput(f"an index is out of range for an axis of size {size}", node=node)


class Tracer:
    """Collects launches.

    Attributes:
        nodes: The names of the nodes that are being lowered.
        index_checks: The axis's size and the node, for each check. Kernels number them from 1.
        overwritable: The inputs that the run updates in place.
    """

    def __init__(self, multiprocessors: int, use_tf32: bool) -> None:
        self.multiprocessors = multiprocessors
        self.use_tf32 = use_tf32
        self.nodes: tuple[str, ...] = ()
        self.launches: list[Launch] = []
        self.index_checks: list[tuple[int, str]] = []
        self.overwritable: set[Buffer] = set()
        self._computed: dict[Hashable, Tensor] = {}

    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        arguments: Sequence[Argument],
        result: Tensor,
        *,
        block: tuple[int, int] | None = None,
        nodes: tuple[str, ...] = (),
    ) -> Tensor:
        check_size(result.shape)
        assert MARK not in kernel.source, "a size that varies is in a kernel's source"
        if result.size:
            block = block or (kernel.threads, 1)
            self.launches.append(
                Launch(kernel, blocks, block, arguments, nodes or self.nodes, result)
            )
        return result

    # Elementwise work.

    def apply(
        self,
        formula: str,
        *operands: Term | Table | Coordinate | float,
        dtype: DataType | None = None,
        shape: Sizes = (),
    ) -> Expression:
        """An expression, by default of the first operand's type. Numbers are f32 or i32."""
        terms = [self._elementwise(operand) for operand in operands]
        shapes = [each for each in (shape, *(term.shape for term in terms)) if each]
        shape = broadcast_shape(*shapes)
        check_size(shape)
        while True:
            result = Expression(formula, tuple(terms), dtype or terms[0].dtype, shape)
            inner = [term for term in terms if isinstance(term, Expression)]
            if result.complexity <= _MAX_COMPLEXITY or not inner:
                return result
            largest = max(inner, key=lambda term: term.complexity)
            computed = self.realize(largest)
            terms = [computed if term is largest else term for term in terms]

    def cast(self, term: Term, dtype: DataType) -> Term:
        if term.dtype is dtype:
            return term
        return (
            self.rounded(term, dtype) if dtype in HALVES else self.apply("{0}", term, dtype=dtype)
        )

    def rounded(self, term: Term, dtype: DataType) -> Expression:
        """With no more precision than it would have in memory, as one of `HALVES`."""
        return self.apply(f"widen(narrow<{C_TYPES[dtype]}>({{0}}))", term, dtype=dtype)

    def unrounded(self, term: Term) -> Term:
        """An expression of halves as float32, so that storing it loses no precision."""
        is_lazy_half = isinstance(term, Expression) and term.dtype in HALVES
        return self.cast(term, DataType.FLOAT) if is_lazy_half else term

    def declared_as(self, term: Term, dtype: DataType) -> Term:
        """Change a term's type. Unlike `cast`, it is not rounded until the result is stored."""
        return term if term.dtype is dtype else self.apply("{0}", term, dtype=dtype)

    def full(self, number: float, dtype: DataType, shape: Sequence[int]) -> Tensor:
        check_size(shape)
        return Tensor.of(number, dtype).broadcast(tuple(shape))

    def index_check(self, size: int, indices: Term) -> int:
        """What a kernel writes to the fault word if one of the indices is beyond `size`."""
        if size == 0 and 0 not in indices.shape:
            raise index_error(size, self.nodes[0])
        self.index_checks.append((size, self.nodes[0]))
        return len(self.index_checks)

    def checked_offset(self, indices: Term, table: Tensor, axis: int) -> Expression:
        """The offsets into `table` of the indices along `axis`. A run reports any out of range."""
        size = table.shape[axis]
        numbers = (size, self.index_check(size, indices), table.strides[axis])
        formula = "checked_index({0}, {1}, {2}, fault) * {3}"
        return self.apply(formula, indices, *numbers, dtype=DataType.INT32)

    def look_up(self, starts: Tensor, offsets: Term) -> Expression:
        """Read, for each element of `starts`, the one that lies `offsets` places after it."""
        return self.apply(LOOK_UP, Table(starts), offsets)

    def assign(self, target: Tensor, term: Term, scatter: Scatter | None = None) -> Tensor:
        value = self._elementwise(term)
        expect_broadcast(value.shape, target.shape)
        if target.size == 0:
            return target
        kernel, threads, arguments = generate(target, value, scatter)
        nodes = (each.nodes for each in parts(value) if isinstance(each, Expression))
        names = tuple(dict.fromkeys(name for each in nodes for name in each))
        if not (isinstance(value, Expression) and value.nodes):
            names += self.nodes
        blocks = count_pieces(threads, kernel.threads)
        return self.launch(kernel, blocks, arguments, target, nodes=names)

    # Bringing terms into memory, in the layouts that kernels need.

    def realize(self, term: Term) -> Tensor:
        """The term in memory, in whatever layout comes cheapest."""
        if isinstance(term, Tensor):
            return term
        if isinstance(term, Expression):
            return self.assign(Tensor.new(term.dtype, term.shape, natural_order(term)), term)
        if term.result is None:
            output = Tensor.new(term.dtype, term.shape, term.order)
            arguments = (*term.arguments, term.epilogue(output))
            term.result = self.launch(term.kernel, term.blocks, arguments, output, nodes=term.nodes)
        return term.result

    def once(self, sources: Hashable, term: Term) -> Tensor:
        """Like `realize`, but terms of the same `sources`, type and shape are computed once."""
        earlier = self._computed.get(sources)
        if earlier is None or (earlier.dtype, earlier.shape) != (term.dtype, term.shape):
            earlier = self._computed[sources] = self.realize(term)
        return earlier

    def dense(self, term: Term, order: Sizes | None = None) -> Tensor:
        """The term without gaps, on a boundary of 16 bytes, and by default in row-major order."""
        if isinstance(term, Product):
            term = self.realize(term)
        if isinstance(term, Tensor):
            if term.is_dense(order) and term.offset % full_pack(term.dtype) == 0:
                return term
            axes = order or tuple(range(len(term.shape)))
            if copy := _rearranged(term, axes, lambda known: known.transpose(axes)):
                return copy.transposed(*map(axes.index, range(len(axes))))
        return self.assign(Tensor.new(term.dtype, term.shape, order), term)

    def writable(self, term: Term) -> Tensor:
        """The term's elements, for the caller to change: an input in place, or else a copy."""
        if isinstance(term, Tensor) and term.buffer in self.overwritable:
            return term
        return self.assign(Tensor.new(term.dtype, term.shape), term)

    def reshape(self, term: Term, shape: Sequence[int]) -> Term:
        shape = tuple(shape)
        expect(
            math.prod(shape) == math.prod(term.shape),
            f"a tensor of shape {term.shape} cannot be reshaped to {shape}",
        )
        if shape == term.shape:
            return term
        if isinstance(term, Product) and _keeps_rows(term, shape):
            return replace(term, shape=shape, order=tuple(range(len(shape))))
        tensor = self.dense(term) if isinstance(term, Expression) else self.realize(term)
        result = tensor.reshaped(shape) or self.dense(tensor).reshaped(shape)
        assert result is not None
        return result

    def shaped(self, term: Term, shape: Sequence[int]) -> Tensor:
        return self.realize(self.reshape(term, shape))

    def rows(self, term: Term, axes: int = 1, multiple: int | None = None) -> Tensor:
        """The last `axes` axes as one that is contiguous, aligned, and padded with zeros.

        Its length is a multiple of `multiple` elements, which by default make 16 bytes.
        """
        multiple = multiple or full_pack(term.dtype)
        outer, length = term.shape[:-axes], math.prod(term.shape[-axes:])
        padded = round_up(length, multiple)
        if isinstance(term, Product):
            term = self.realize(term)
        if isinstance(term, Tensor):
            flat = term.reshaped((*outer, length))
            if flat and padded == length and has_aligned_rows(flat, multiple):
                return flat
            margins = [*[(0, 0)] * len(outer), (0, padded - length)]
            key = (axes, padded, "rows")
            if copy := _rearranged(term, key, lambda x: np.pad(x.reshape(*outer, length), margins)):
                return copy
        result = Tensor.new(term.dtype, (*outer, padded))
        self.assign(self.shaped(result.between(-1, 0, length), term.shape), term)
        self.assign(result.between(-1, length, padded), Tensor.of(0, term.dtype))
        return result

    def pad(self, term: Term, margins: Sequence[tuple[int, int]], filler: Term) -> Tensor:
        """Add elements before and after each axis. A negative margin takes some away."""
        tensor = self.realize(term)
        axes = list(zip(tensor.shape, margins, strict=True))
        shape = [size + before + after for size, (before, after) in axes]
        check_size(shape)
        source = tensor
        for axis, (size, (before, after)) in enumerate(axes):
            source = source.between(axis, max(0, -before), size + min(0, after))
        if source.shape == tuple(shape):
            return source
        result = places = self.assign(Tensor.new(tensor.dtype, shape, tensor.order), filler)
        for axis, (before, _) in enumerate(margins):
            places = places.between(axis, max(0, before), max(0, before) + source.shape[axis])
        self.assign(places, source)
        return result

    def _elementwise(self, operand: Term | Table | Coordinate | float) -> Elementwise:
        if isinstance(operand, int | float):
            is_float = isinstance(operand, float)
            return Tensor.of(operand, DataType.FLOAT if is_float else DataType.INT32)
        return self.realize(operand) if isinstance(operand, Product) else operand


def natural_order(term: Term) -> Sizes | None:
    """The layout of a term, or else of its inputs. This is how channels-last propagates."""
    if isinstance(term, Product):
        return term.order
    for part in parts(term):
        tensor = part.tensor if isinstance(part, Table) else part
        if not isinstance(tensor, Tensor) or len(tensor.shape) != len(term.shape):
            continue
        moving = [
            bool(step) or size == 1 for size, step in zip(term.shape, tensor.strides, strict=True)
        ]
        if tensor.shape == term.shape and all(moving):
            return tensor.order
    return None


def _keeps_rows(product: Product, shape: Sizes) -> bool:
    is_row_major = product.order == tuple(range(len(product.shape)))
    return product.result is None and is_row_major and shape[-1:] == product.shape[-1:]


def has_aligned_rows(tensor: Tensor, multiple: int) -> bool:
    *outer, (_, step) = zip(tensor.shape, tensor.strides, strict=True)
    starts = [tensor.offset, *(stride for size, stride in outer if size > 1)]
    return step == 1 and all(start >= 0 and start % multiple == 0 for start in starts)


def _rearranged(
    tensor: Tensor, layout: Hashable, arrange: Callable[[Array], Array]
) -> Tensor | None:
    """Rearrange a weight on the host, once for all shapes. `None` if each run must copy it."""
    if tensor.buffer.contents is None or varies((*tensor.shape, *tensor.strides, tensor.offset)):
        return None
    key = (tensor.shape, tensor.strides, tensor.offset, layout)
    copies, known = tensor.buffer.rearranged, tensor.known
    if (
        known is not None
        and tensor.number is None
        and key not in copies
        and len(copies) < _MAX_LAYOUTS
    ):
        check_size(tensor.shape)
        copies[key] = Tensor.of(np.array(arrange(known), order="C"))
    return copies.get(key)
