"""Writing one kernel for an expression.

Sizes, strides and numbers are arguments, so a kernel serves every shape with the same pattern.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from epkit.sdk import DataType
from epkit_cuda._compiler.kernels import C_TYPES, Kernel, full_pack, wide
from epkit_cuda._tracing.expressions import Coordinate, Elementwise, Expression, Table, parts
from epkit_cuda._tracing.launches import Argument, Special
from epkit_cuda._tracing.symbols import is_symbol
from epkit_cuda._tracing.tensors import Tensor, merge_axes

_SOURCE = """\
#include "elementwise.cuh"

extern "C" __global__ void {name}(
    {parameters}) {{
  const u32 index = global_thread() * {width};
  if (index >= count) return;
  const auto position = locate(sizes, index);
  {before}
#pragma unroll
  for (int k = 0; k < {width}; ++k) {{
    {inside}
  }}
  {after}
}}
"""


class Scatter(NamedTuple):
    """Writes each element `offset` places further on, replacing or combining with the old one.

    An element with an index out of range is not written, so it cannot spoil a cache.
    """

    offset: Elementwise
    combine: str | None


class Generated(NamedTuple):
    kernel: Kernel
    threads: int
    arguments: list[Argument]


def generate(target: Tensor, value: Elementwise, scatter: Scatter | None = None) -> Generated:
    terms = list(parts(value, scatter.offset) if scatter else parts(value))
    strided = [term for term in terms if _is_strided(term)]
    layouts = [target.strides, *(_strides(term, target) for term in strided)]

    # Neighbouring threads write neighbouring elements.
    order = range(len(target.shape)) if scatter else target.order
    sizes, merged = merge_axes(
        [target.shape[axis] for axis in order],
        [[strides[axis] for axis in order] for strides in layouts],
    )
    strides = dict(zip(strided, merged[1:], strict=True))
    loaded = [(term, each) for term, each in strides.items() if isinstance(term, Tensor)]
    width = 1 if scatter else _width(sizes[-1], [(target, merged[0]), *loaded])

    writer = _Writer(sizes, width, scatters=scatter is not None)
    for term in terms:
        writer.compute(term, strides.get(term, ()))
    writer.store(target, merged[0], value, scatter)
    name = "scatter" if scatter else "copy" if len(terms) == 1 else "elementwise"
    return Generated(Kernel(name, writer.source(name)), target.size // width, writer.arguments)


def _is_strided(term: Elementwise) -> bool:
    return term.number is None if isinstance(term, Tensor) else not isinstance(term, Expression)


def _strides(term: Elementwise, target: Tensor) -> Sequence[int]:
    if isinstance(term, Coordinate):
        counting = len(target.shape) - len(term.shape) if term.shape[0] > 1 else None
        return [int(axis == counting) for axis in range(len(target.shape))]
    tensor = term.tensor if isinstance(term, Table) else term
    assert isinstance(tensor, Tensor)
    return tensor.broadcast(target.shape).strides


def _width(length: int, tensors: Sequence[tuple[Tensor, Sequence[int]]]) -> int:
    """How many neighbouring elements a thread can load and store at once."""
    moving = [(tensor, strides) for tensor, strides in tensors if strides[-1]]
    width = min((full_pack(tensor.dtype) for tensor, _ in moving), default=1)
    fits = length % width == 0 and all(
        strides[-1] == 1 and all(step % width == 0 for step in (tensor.offset, *strides[:-1]))
        for tensor, strides in moving
    )
    return width if fits else 1


def _bits(number: int | float, dtype: DataType) -> int:
    if is_symbol(number):
        return cast(int, number)
    return int.from_bytes(np.array(number, dtype.numpy).tobytes(), "little", signed=True)


class _Writer:
    def __init__(self, sizes: Sequence[int], width: int, scatters: bool) -> None:
        self.arguments: list[Argument] = []
        self._rank = len(sizes)
        self._width = width
        self._names: dict[Elementwise, str] = {}
        self._parameters: list[str] = []
        self._before: list[str] = []
        self._inside: list[str] = []
        self._after = ""
        self._declare(f"Sizes<{self._rank}> sizes", sizes)
        self._declare("u32 count", math.prod(sizes))
        self._declare("i32* reported" if scatters else "i32* fault", Special.FAULT_ADDRESS)
        if scatters:
            self._before += ["i32 site = 0;", "i32* const fault = &site;"]

    def compute(self, term: Elementwise, strides: Sequence[int]) -> None:
        name = self._names[term] = f"v{len(self._names)}"
        computed = C_TYPES[wide(term.dtype)]
        if isinstance(term, Expression):
            formula = term.formula.format(*(self._names[each] for each in term.operands))
            self._inside.append(f"const auto {name} = static_cast<{computed}>({formula});")
        elif isinstance(term, Coordinate):
            self._declare(f"Strides<{self._rank}> {name}_in", strides)
            self._inside.append(f"const i32 {name} = {name}_in.offset(position, k);")
        elif isinstance(term, Table):
            self._declare_operand(f"{name}_in", "const ", term.tensor, strides)
            self._inside.append(f"const auto* {name} = {name}_in.at(position, k);")
        elif not strides:
            self._declare(f"{computed} {name}", _bits(term.number, wide(term.dtype)))
        else:
            count, place = (self._width, "k") if strides[-1] or self._width == 1 else (1, "0")
            self._declare_operand(f"{name}_in", "const ", term, strides)
            self._before.append(
                f"const auto {name}_pack = load_pack<{count}>({name}_in.at(position));"
            )
            self._inside.append(f"const {computed} {name} = widen({name}_pack[{place}]);")

    def store(
        self, target: Tensor, strides: Sequence[int], value: Elementwise, scatter: Scatter | None
    ) -> None:
        self._declare_operand("target", "", target, strides)
        stored, result = C_TYPES[target.dtype], self._names[value]
        if scatter is None:
            self._before.append(f"Pack<{stored}, {self._width}> results;")
            self._inside.append(f"results[k] = narrow<{stored}>({result});")
            self._after = "store_pack(target.at(position), results);"
            return
        self._inside.append("if (site) { *reported = site; return; }")
        address = f"target.at(position) + {self._names[scatter.offset]}"
        if scatter.combine is None:
            self._inside.append(f"*({address}) = narrow<{stored}>({result});")
        else:
            update = f"[=](auto old) {{ return {scatter.combine.format('old', result)}; }}"
            self._inside.append(f"update_atomically({address}, {update});")

    def source(self, name: str) -> str:
        return _SOURCE.format(
            name=name,
            width=self._width,
            parameters=",\n    ".join(self._parameters),
            before="\n  ".join(self._before),
            inside="\n    ".join(self._inside),
            after=self._after,
        )

    def _declare(self, parameter: str, argument: Argument) -> None:
        self._parameters.append(parameter)
        self.arguments.append(argument)

    def _declare_operand(
        self, name: str, qualifier: str, tensor: Tensor, strides: Sequence[int]
    ) -> None:
        kind = f"Operand<{qualifier}{C_TYPES[tensor.dtype]}, {self._rank}>"
        self._declare(f"{kind} {name}", (tensor, *strides))
