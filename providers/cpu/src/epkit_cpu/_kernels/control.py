"""Branches, loops, sequences, optional values, and calls of Python functions."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Kernel, Unary, Variadic
from epkit_cpu._python_steps import PythonStep
from epkit_cpu._steps import Routine


class If(Kernel):
    """`captured` holds what `then_branch` reads from outside, and then what `else_branch` does."""

    condition: Value
    captured: Variadic
    _: KW_ONLY
    then_branch: Routine
    else_branch: Routine


class WithBody(Kernel):
    """`arguments` are the node's inputs, and then `captures` values that the body reads too."""

    arguments: Variadic
    _: KW_ONLY
    body: Routine
    captures: int


class Stacking(WithBody):
    """A kernel that stacks outputs of its body.

    In case the body never runs, it is told the type and rank of each output of the body, and all
    their sizes in one list. A type or a size that is unknown is 0.
    """

    _: KW_ONLY
    output_types: Sequence[int]
    output_ranks: Sequence[int]
    output_sizes: Sequence[int]


class Loop(Stacking):
    _: KW_ONLY
    counter_shape: Sequence[int] = ()
    condition_shape: Sequence[int] = ()


class Scan(Stacking):
    _: KW_ONLY
    num_scan_inputs: int
    scan_input_axes: Sequence[int] = ()
    scan_input_directions: Sequence[int] = ()
    scan_output_axes: Sequence[int] = ()
    scan_output_directions: Sequence[int] = ()


class BatchedScan(Stacking):
    """Scan as it was in opset 8."""

    _: KW_ONLY
    num_scan_inputs: int
    directions: Sequence[int] = ()


class SequenceMap(WithBody): ...


class SequenceEmpty(Kernel):
    ignores = ("dtype",)


class SequenceConstruct(Kernel):
    tensors: Variadic


class SequenceInsert(Kernel):
    sequence: Value
    tensor: Value
    position: Value | None = None


class SequenceErase(Kernel):
    sequence: Value
    position: Value | None = None


class SequenceAt(Kernel):
    sequence: Value
    position: Value


class SequenceLength(Kernel):
    sequence: Value


class SplitToSequence(Unary):
    split: Value | None = None
    _: KW_ONLY
    axis: int = 0
    keepdims: bool = True


class ConcatFromSequence(Kernel):
    sequence: Value
    _: KW_ONLY
    axis: int
    new_axis: bool = False


class OptionalHasElement(Kernel):
    optional: Value | None = None


class OptionalGetElement(Kernel):
    optional: Value


class Python(Kernel):
    arguments: Variadic
    _: KW_ONLY
    function: PythonStep
