"""Merging the low-bit products that read the same input.

The input is then rounded once, and the threads meet once. A decoder's layer has two such groups:
its queries, keys and values, and the gate and up projections of its feed-forward part.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from epkit_cpu._kernels import (
    GatedLowBitMatMul,
    LowBitMatMul,
    MergedLowBitMatMul,
    Mul,
    SiblingProducts,
)
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._passes.followers import take_activation
from epkit_cpu._steps import Routine, Step

_Product: TypeAlias = Step[LowBitMatMul]
_Siblings = TypeVar("_Siblings", bound=SiblingProducts)


def fuse_gates(routine: Routine) -> None:
    flow = Dataflow(routine)
    muls: list[Step[Any]] = list(routine.steps_of(Mul))
    for mul in muls:
        unshared = [value for value in mul.kernel.inputs if flow.sole_reader(value, Mul)]
        factors = [step for value in unshared if (step := flow.producer(value, LowBitMatMul))]
        if len(factors) != 2 or not all(map(_can_merge, factors)):
            continue
        gate, up = factors if factors[1].kernel.activation == "None" else factors[::-1]
        alike = _kind_of(gate) == _kind_of(up) and gate.kernel.N == up.kernel.N
        if alike and up.kernel.activation == "None":
            mul.kernel = _joined(GatedLowBitMatMul, [gate, up])
            mul.nodes = _nodes_of([gate, up, mul])
            take_activation(mul.kernel, gate.kernel)


def merge_products(routine: Routine) -> None:
    groups: dict[object, list[_Product]] = {}
    for step in routine.steps_of(LowBitMatMul):
        if _can_merge(step) and step.kernel.activation == "None":
            groups.setdefault(_kind_of(step), []).append(step)
    merged: set[Step[Any]] = set()
    for group in groups.values():
        if len(group) > 1:
            # Only the input is not constant, so the others can move up to the first one's place.
            first: Step[Any] = group[0]
            first.kernel = _joined(MergedLowBitMatMul, group)
            first.outputs, first.nodes = [step.output for step in group], _nodes_of(group)
            merged.update(group[1:])
    routine.steps = [step for step in routine.steps if step not in merged]


def _can_merge(step: _Product) -> bool:
    product = step.kernel
    operands = filter(None, (product.b, product.scales, product.zeros, product.bias))
    has_weights = 0 not in (product.b.shape or (0,))
    is_plain = product.residual is None and step.packing is None
    return is_plain and has_weights and all(each.is_constant for each in operands)


def _kind_of(step: _Product) -> object:
    product = step.kernel
    return product.a, product.K, product.block_size, product.bits, product.accuracy_level


def _joined(kind: type[_Siblings], steps: Sequence[_Product]) -> _Siblings:
    products = [step.kernel for step in steps]
    first = products[0]
    return kind(
        first.a,
        [term for each in products for term in (each.b, each.scales, each.zeros, each.bias)],
        K=first.K,
        N=[each.N for each in products],
        block_size=first.block_size,
        bits=first.bits,
        accuracy_level=first.accuracy_level,
    )


def _nodes_of(steps: Sequence[Step[Any]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for step in steps for node in step.nodes))
