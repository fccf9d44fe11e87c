"""Letting kernels that read through strides do the job of a neighbouring Transpose."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_cpu._passes.dataflow import Dataflow, absorb
from epkit_cpu._steps import Routine, Step

Perm = tuple[int, ...]


def permutation(step: Step | None) -> Perm | None:
    """The permutation of a Transpose, unless it is unknown or cannot fit the input."""
    if step is None or step.kernel != "Transpose" or step.inputs[0] is None:
        return None
    rank = step.inputs[0].rank
    perm = tuple(step.attributes.get("perm") or reversed(range(rank or 0)))
    return (
        perm if perm and rank in (len(perm), None) and sorted(perm) == [*range(len(perm))] else None
    )


def compose(first: Sequence[int], second: Sequence[int]) -> Perm:
    """The permutation that has the effect of `first` followed by `second`."""
    return tuple(first[axis] for axis in second)


def absorb_transposes(routine: Routine) -> None:
    flow = Dataflow(routine)
    for step in [step for step in routine.steps if step.kernel in ("MatMul", "Attend")]:
        if step.kernel == "MatMul":
            _into_matmul(flow, step)
        else:
            _into_attend(flow, step)


def _into_matmul(flow: Dataflow, step: Step) -> None:
    for index, flag in enumerate(("transA", "transB")):
        source = flow.producer(step.inputs[index])
        perm = permutation(source)
        if source and perm and perm == (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2):
            step.inputs[index] = source.inputs[0]
            step.attributes[flag] = not step.attributes.get(flag)
            step.nodes += source.nodes


def _into_attend(flow: Dataflow, step: Step) -> None:
    for index, name in enumerate(("query_perm", "key_perm", "value_perm")):
        source = flow.producer(step.inputs[index])
        perm = permutation(source)
        if source and perm and len(perm) == 4:
            step.inputs[index] = source.inputs[0]
            step.attributes[name] = compose(perm, step.attributes[name])
            step.nodes += source.nodes
    follower = flow.sole_reader(step.outputs[0])
    perm = permutation(follower)
    if follower and perm and len(perm) == 4 and perm[3] == 3:
        step.attributes["output_perm"] = compose(step.attributes["output_perm"], perm)
        absorb(step, follower)
