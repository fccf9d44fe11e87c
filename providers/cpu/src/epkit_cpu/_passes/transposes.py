"""Folding a Transpose into a neighbouring kernel that can read or write through strides."""

from __future__ import annotations

from collections.abc import Sequence

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Attend, MatMul, Transpose
from epkit_cpu._passes.dataflow import Dataflow, absorb
from epkit_cpu._steps import Routine, Step
from epkit_toolkit import permuted

Perm = tuple[int, ...]


def permutation(transpose: Transpose) -> Perm:
    """The order of the axes. Empty if it is unknown or cannot fit the input."""
    rank = transpose.x.rank
    perm = tuple(transpose.perm or reversed(range(rank or 0)))
    return perm if rank in (len(perm), None) and sorted(perm) == [*range(len(perm))] else ()


def absorb_transposes(routine: Routine) -> None:
    flow = Dataflow(routine)
    # Listed first, so that a Transpose that has become an Attend does not get a turn of its own.
    steps = [(step, step.kernel) for step in routine.steps]
    for step, kernel in steps:
        if isinstance(kernel, MatMul):
            kernel.a, kernel.transA = _matrix_operand(flow, step, kernel.a, kernel.transA)
            kernel.b, kernel.transB = _matrix_operand(flow, step, kernel.b, kernel.transB)
        elif isinstance(kernel, Attend):
            _into_attend(flow, step, kernel)


def _matrix_operand(
    flow: Dataflow, step: Step[Kernel], value: Value, transposed: bool
) -> tuple[Value, bool]:
    """An operand of MatMul and its flag, after absorbing a swap of the last two axes."""
    source = flow.producer(value, Transpose)
    perm = permutation(source.kernel) if source else ()
    if source is None or perm != (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2):
        return value, transposed
    step.nodes += source.nodes
    return source.kernel.x, not transposed


def _into_attend(flow: Dataflow, step: Step[Kernel], attend: Attend) -> None:
    def operand(value: Value, order: Sequence[int]) -> tuple[Value, Sequence[int]]:
        source = flow.producer(value, Transpose)
        if source is None or len(perm := permutation(source.kernel)) != 4:
            return value, order
        step.nodes += source.nodes
        return source.kernel.x, permuted(perm, order)

    attend.query, attend.query_perm = operand(attend.query, attend.query_perm)
    attend.key, attend.key_perm = operand(attend.key, attend.key_perm)
    attend.value, attend.value_perm = operand(attend.value, attend.value_perm)
    follower = flow.sole_reader(step.output, Transpose)
    if follower and len(perm := permutation(follower.kernel)) == 4 and perm[3] == 3:
        attend.output_perm = permuted(attend.output_perm, perm)
        absorb(step, follower)
