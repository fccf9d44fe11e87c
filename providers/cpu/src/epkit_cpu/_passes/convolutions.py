"""Faster methods for certain convolutions."""

from __future__ import annotations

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


def fuse_separable_blocks(routine: Routine) -> None:
    """Join a depthwise convolution with the pointwise one after it, and any dense one before it."""
    flow = Dataflow(routine)
    for depthwise in routine.steps_of(Conv):
        if not _is_depthwise(depthwise.kernel) or depthwise.kernel.residual:
            continue
        project = _next_conv(flow, depthwise)
        if project is None or not _is_pointwise(project.kernel):
            continue
        stages = [depthwise, Step(project.kernel, project.outputs, project.nodes)]
        expand = flow.producer(depthwise.kernel.x, Conv)
        can_join = expand and _is_dense(expand.kernel) and not expand.kernel.residual
        if expand and can_join and _next_conv(flow, expand):
            stages.insert(0, expand)
        x, residual, y = stages[0].kernel.x, project.kernel.residual, project.output
        if y is None or x.is_constant or (residual and residual.is_constant):
            continue
        inputs = (x, residual) if residual else (x,)
        block: Step[Kernel] = project
        block.kernel = SeparableBlock.from_inputs(inputs, stages=Routine(inputs, (y,), [*stages]))
        block.nodes = tuple(node for stage in stages for node in stage.nodes)


def choose_winograd(routine: Routine) -> None:
    for step in routine.steps_of(Conv):
        conv = step.kernel
        if _is_dense(conv) and conv.bfloat16 is None:
            conv.winograd = winograd_tile(_weight_shape(conv), conv.strides, conv.dilations)


def winograd_tile(weights: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> int:
    """The size that is best for dense weights of this shape, or 0 if the direct method is."""
    if list(weights[2:]) != [3, 3] or not {*strides, *dilations} <= {1}:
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
