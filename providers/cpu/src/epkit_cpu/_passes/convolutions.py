"""Faster methods for certain convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from epkit.sdk import DataType
from epkit_cpu._kernel import Kernel
from epkit_cpu._kernels import Conv, SeparableBlock
from epkit_cpu._passes.dataflow import Dataflow
from epkit_cpu._steps import Routine, Step

# Below this, Winograd's transforms cost more than they save.
_MIN_WINOGRAD_CHANNELS = 16
# Tiles of 4 make the weights 4 times as large, and tiles of 2 nearly twice. Wide layers come with
# small images, where reading weights is what takes the time.
_MAX_CHANNEL_PAIRS = {4: 256 * 256, 2: 512 * 512}
# Along one axis, narrow results leave too little to save, and the weights take twice the memory.
_MIN_LINE_CHANNELS = 32
_MAX_LINE_WEIGHTS = 256 << 10


def fuse_separable_blocks(routine: Routine) -> None:
    """Join a depthwise convolution with a dense one before it and a pointwise one after it."""
    flow = Dataflow(routine)
    for depthwise in routine.steps_of(Conv):
        if not _is_depthwise(depthwise.kernel) or depthwise.kernel.residual:
            continue
        project = _next_conv(flow, depthwise)
        if project and not _is_pointwise(project.kernel):
            project = None
        expand = _expansion(flow, depthwise)
        if not project and (not expand or _winograd_size(expand.kernel)):
            continue
        last = project or depthwise
        stages = [
            Step(step.kernel, step.outputs, step.nodes)
            for step in (expand, depthwise, project)
            if step
        ]
        x, residual, y = stages[0].kernel.x, last.kernel.residual, last.output
        if y is None or x.is_constant or (residual and residual.is_constant):
            continue
        inputs = (x, residual) if residual else (x,)
        block: Step[Kernel] = last
        block.kernel = SeparableBlock.from_inputs(
            inputs, stages=Routine(inputs, (y,), [*stages]), expands=expand is not None
        )
        block.nodes = tuple(node for stage in stages for node in stage.nodes)


def _expansion(flow: Dataflow, depthwise: Step[Conv]) -> Step[Conv] | None:
    step = flow.producer(depthwise.kernel.x, Conv)
    can_join = step and _is_dense(step.kernel) and not step.kernel.residual
    return step if step and can_join and _next_conv(flow, step) else None


def choose_winograd(routine: Routine) -> None:
    for step in routine.steps_of(Conv):
        step.kernel.winograd = _winograd_size(step.kernel)


def _winograd_size(conv: Conv) -> int:
    if not _is_dense(conv) or conv.bfloat16 is not None:
        return 0
    return winograd_size(_weight_shape(conv), conv.strides, conv.dilations)


def winograd_size(weights: list[int], strides: Sequence[int], dilations: Sequence[int]) -> int:
    """The size of tile that is best for dense weights of this shape, or 0 for the direct method."""
    if weights[2:] == [3, 3]:
        return _square_tile(weights, strides, dilations)
    fits = len(weights) <= 4 and weights[-1] >= 3 and set(strides[-1:]) <= {1}
    pays = min(weights[:2]) >= _MIN_LINE_CHANNELS and math.prod(weights) <= _MAX_LINE_WEIGHTS
    return 4 if fits and pays else 0


def _square_tile(weights: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> int:
    """The side of the best square tile for dense weights of this shape, or 0 if there is none."""
    if not {*strides, *dilations} <= {1}:
        return 0
    outputs, inputs = weights[:2]
    if min(inputs, outputs) < _MIN_WINOGRAD_CHANNELS:
        return 0
    sizes = [size for size, most in _MAX_CHANNEL_PAIRS.items() if inputs * outputs <= most]
    return max(sizes, default=0)


def _weight_shape(conv: Conv) -> list[int]:
    """Empty unless the weights are floats, and they and the bias are constant."""
    weights, bias = conv.weights, conv.bias
    if weights.dtype is not DataType.FLOAT or not weights.is_constant:
        return []
    if bias and not bias.is_constant:
        return []
    shape = [size for size in weights.shape or () if isinstance(size, int)]
    return shape if len(shape) >= 3 and all(shape) else []


def _is_dense(conv: Conv) -> bool:
    return bool(_weight_shape(conv)) and conv.group == 1


def _is_pointwise(conv: Conv) -> bool:
    return _is_dense(conv) and set(_weight_shape(conv)[2:]) == {1}


def _is_depthwise(conv: Conv) -> bool:
    return _weight_shape(conv)[:2] == [conv.group, 1]


def _next_conv(flow: Dataflow, step: Step[Conv]) -> Step[Conv] | None:
    """The convolution that takes the step's result as its image, if nothing else reads that."""
    reader = flow.sole_reader(step.output, Conv)
    return reader if reader and reader.kernel.x is step.output else None
