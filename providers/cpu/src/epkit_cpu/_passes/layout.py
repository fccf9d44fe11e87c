"""Keeping tensors channels-last from one convolution to the next.

Each sliding-window step is lowered between two transposes. This pass sends every Transpose through
the toolkit's `LayoutTracker`, which cancels those that undo each other. A step in between that can
work in any layout is rewritten to work channels-last, so that the transposes around it cancel too.
The transposes that are bypassed stay in place, and are dropped if nothing reads them any more.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epkit.sdk import DataType, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import constant, temporary
from epkit_cpu._kernel import Kernel
from epkit_cpu._passes.transposes import Perm, permutation
from epkit_cpu._quantized import is_single
from epkit_cpu._steps import Routine, Step
from epkit_toolkit import LayoutTracker, channels_first

# Their inputs broadcast against each other, and they name no axis.
_ELEMENTWISE = frozenset(
    {
        *(kernels.Abs, kernels.Neg, kernels.Reciprocal, kernels.Softsign, kernels.Cast),
        *(kernels.Activate, kernels.ExponentialUnit, kernels.PRelu),
        *(kernels.Add, kernels.Sub, kernels.Mul, kernels.Div, kernels.Pow, kernels.QuantizedAdd),
        *(kernels.Max, kernels.Min, kernels.Equal, kernels.Greater, kernels.Less, kernels.Where),
    }
)
# Their first input is the image, or all of Concat's are. `_renumber_axes` adapts the rest.
_ALONG_AXES = frozenset(
    {
        *(kernels.Concat, kernels.Split, kernels.Slice, kernels.Pad, kernels.Resize),
        *(kernels.ChannelAffine, kernels.ReduceMax, kernels.ReduceMean, kernels.ReduceSum),
        *(kernels.QuantizeLinear, kernels.DequantizeLinear, kernels.LookUpBytes),
    }
)


def propagate_layout(routine: Routine) -> None:
    if sum(1 for _ in routine.steps_of(kernels.Transpose)) < 2:
        return
    rewriter = _Rewriter()
    for step in routine.steps:
        rewriter.add(step)
    routine.steps = rewriter.steps


class _Rewriter:
    def __init__(self) -> None:
        self.steps: list[Step[Kernel]] = []
        self._layouts = LayoutTracker(self._emit_transpose, shortcut=_skip_identity)
        # The results of channels-last steps, in ONNX's layout again.
        self._restored: set[Value] = set()
        # For `_emit_transpose`: the nodes of the step being added, and the value to write.
        self._nodes: tuple[str, ...] = ()
        self._target = temporary(None)

    def add(self, step: Step[Kernel]) -> None:
        self._nodes = step.nodes
        kernel = step.kernel
        if isinstance(kernel, kernels.Transpose) and (perm := permutation(kernel)):
            if step.output:
                self._transpose(kernel.x, perm, step.output)
                if step.restores_layout:
                    self._restored.add(step.output)
        elif not self._add_channels_last(step):
            self.steps.append(step)

    def _transpose(self, value: Value, perm: Perm, output: Value) -> None:
        """Make `output` the transpose of `value`, by a new Transpose or as a copy of an old one."""
        self._target = output
        result = self._layouts.transpose(value, perm)
        if result is not output:
            self.steps.append(Step(kernels.Identity(result), [output], self._nodes))
            unmoved = (result, range(len(perm)))
            self._layouts.record(output, *(self._layouts.origin(result) or unmoved))

    def _emit_transpose(self, value: Value, perm: Perm) -> Value:
        self.steps.append(Step(kernels.Transpose(value, perm=perm), [self._target], self._nodes))
        return self._target

    def _add_channels_last(self, step: Step[Kernel]) -> bool:
        """Add the step on channels-last tensors, if it can work on them and an input is one."""
        broadcasts = type(step.kernel) in _ELEMENTWISE
        if not broadcasts and type(step.kernel) not in _ALONG_AXES:
            return False
        inputs = step.kernel.inputs
        images = inputs if broadcasts or isinstance(step.kernel, kernels.Concat) else inputs[:1]
        order = self._layouts.preferred_order(*(x for x in images if x and x in self._restored))
        if order is None or not all(self._can_convert(x, len(order), broadcasts) for x in images):
            return False
        kernel = step.kernel.copy()
        if not broadcasts and not _renumber_axes(kernel, order):
            return False

        kernel.inputs[: len(images)] = [x and self._convert(x, order) for x in images]
        results = [output and _transposed_twin(output, order) for output in step.outputs]
        self.steps.append(Step(kernel, results, step.nodes))
        for result, output in zip(results, step.outputs, strict=True):
            if result and output:
                self._transpose(result, channels_first(len(order)), output)
                self._restored.add(output)
        return True

    def _can_convert(self, value: Value | None, rank: int, broadcasts: bool) -> bool:
        if value is None:
            return False
        if (origin := self._layouts.origin(value)) and len(origin[1]) == rank:
            return True
        return value.rank == rank or (broadcasts and value.rank is not None and value.rank < rank)

    def _convert(self, value: Value, order: Perm) -> Value:
        """`value` as channels-last. If its rank is lower, it first gets leading axes of size 1."""
        origin = self._layouts.origin(value)
        if origin and origin[1] == channels_first(len(order)):
            return origin[0]
        if value.shape is not None and len(value.shape) < len(order):
            if all(size == 1 for size in value.shape):
                return value
            value = self._with_rank(value, len(order))
        if (contents := value.constant) is not None:
            return Value.of(value.name, np.ascontiguousarray(contents.transpose(order)))
        converted = _transposed_twin(value, order)
        self._transpose(value, order, converted)
        return converted

    def _with_rank(self, value: Value, rank: int) -> Value:
        shape = value.shape or ()
        added = range(rank - len(shape))
        if (contents := value.constant) is not None:
            return Value.of(value.name, np.expand_dims(contents, tuple(added)))
        wider = temporary(value.dtype, (1,) * len(added) + shape)
        unsqueeze = kernels.Unsqueeze(value, constant(added, DataType.INT64))
        self.steps.append(Step(unsqueeze, [wider], self._nodes))
        return wider


def _skip_identity(value: Value, perm: Perm) -> Value | None:
    """If the rank is unknown the Transpose stays, because it checks the rank at run time."""
    return value if perm == tuple(range(len(perm))) and value.rank == len(perm) else None


def _transposed_twin(value: Value, order: Perm) -> Value:
    """A new value, of the type that `value` has after a transpose by `order`."""
    shape = value.shape if value.shape and value.rank == len(order) else (None,) * len(order)
    return temporary(value.dtype, tuple(shape[axis] for axis in order))


def _renumber_axes(kernel: Kernel, order: Perm) -> bool:
    """Adapt the kernel's axes to an image that is transposed by `order`. Returns whether it could.

    If it could not, the kernel may have been changed and must be discarded.
    """
    all_axes = range(len(order))
    match kernel:
        case kernels.LookUpBytes():
            return True
        case kernels.LinearQuantization() if is_single(kernel.scale):
            return True
        case kernels.LinearQuantization() if kernel.block_size:
            return False
        case (
            kernels.LinearQuantization()
            | kernels.ChannelAffine()
            | kernels.Concat()
            | kernels.Split()
        ):
            if axes := _renumbered([kernel.axis], order):
                kernel.axis = axes[0]
        case kernels.Resize():
            axes = kernel.axes = _renumbered(kernel.axes or all_axes, order)
        case kernels.Reduction() if not kernel.keepdims:
            return False
        case kernels.Pad() | kernels.Slice() | kernels.Reduction():
            default = all_axes if isinstance(kernel, kernels.Pad) else ()
            axes = _renumbered(_constant_axes(kernel.axes) if kernel.axes else default, order)
            kernel.axes = constant(axes, DataType.INT64)
        case _:
            return False
    return bool(axes)


def _constant_axes(axes: Value) -> list[int]:
    contents = axes.constant
    return [] if contents is None or contents.ndim != 1 else list(contents.tolist())


def _renumbered(axes: Sequence[int], order: Perm) -> list[int]:
    """Where the axes are after a transpose by `order`. Empty if one is out of range."""
    if not all(-len(order) <= axis < len(order) for axis in axes):
        return []
    return [order.index(axis % len(order)) for axis in axes]
